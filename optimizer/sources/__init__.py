"""The stages Resolve and Read: folders, the Hugging Face hub, exports and tokenizers."""
