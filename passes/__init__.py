"""The graph rewrites, with one pass a file, and the analyses that they share. Nothing here is public."""
