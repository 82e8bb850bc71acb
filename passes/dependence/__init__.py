"""What one element of a tensor depends on, for inputs of any size and value. `tracer.py` is the place to start."""
