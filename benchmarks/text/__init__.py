"""From text to embeddings on the CPU, beside sentence-transformers."""
