"""Passes that prepare a fused graph for TensorRT: half precision, and the native target."""
