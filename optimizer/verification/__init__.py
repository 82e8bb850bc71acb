"""Compare a result's outputs with its source's, and find the first tensor where they differ."""
