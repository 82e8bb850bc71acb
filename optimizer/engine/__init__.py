"""Find the installed TensorRT, and build one engine with it in a child process."""
