"""Serving through Triton Inference Server, and in `http` through a server of our own."""
