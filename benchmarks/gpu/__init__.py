"""`make gpu` and `make tune`. Every step but the timing also runs without a GPU, at toy sizes."""
