"""From text to batches: tokenizer, sources, token cache, order and the data module."""
