"""The fused ops: their definitions, their kernels, and their registration with TensorRT."""
