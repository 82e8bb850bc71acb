"""The export's child process. It alone imports PyTorch, `transformers` and sentence-transformers."""
