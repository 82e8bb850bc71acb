"""`trtfuse.load`: check a request, fit it to the model's shapes, run it, and assemble the outputs."""
