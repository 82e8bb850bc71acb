"""Compile a model, and verify the compiled graph against it on the CPU."""
