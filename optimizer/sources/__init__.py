"""Models on the Hugging Face hub or in a folder: their ONNX file or its export, their tokenizer and their pooling."""
