"""An ONNX model as a file or a proto: read, validate, normalize, save, and run as written."""
