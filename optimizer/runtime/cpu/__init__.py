"""What makes a fused graph fast in ONNX Runtime on a CPU. The stored graph stays portable, and `load` applies this."""
