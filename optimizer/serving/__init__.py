"""Serving through Triton Inference Server."""
