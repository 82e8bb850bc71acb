"""Take a source through the stages. Only this package strings them together; start at `loop.py`."""
