"""From text to token ids: the tokenizer that travels with a result."""
