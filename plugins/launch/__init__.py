"""Ways to run a kernel: as PTX for an engine, through the CUDA driver, or in Triton's interpreter."""
