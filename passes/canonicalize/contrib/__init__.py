"""ONNX Runtime's own ops, written out as standard ones."""
