"""Take one model through the passes. `pipeline.py` is the place to start."""
