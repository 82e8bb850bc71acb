"""`trtfuse serve`: one model behind the HTTP interfaces of OpenAI and Text Embeddings Inference (TEI)."""
