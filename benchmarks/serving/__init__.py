"""Benchmarks of `trtfuse serve`."""
