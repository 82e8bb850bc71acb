"""The fused ops: their definitions, kernels and TensorRT registration. Only `errors` is public."""
