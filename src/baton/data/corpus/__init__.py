"""A corpus's files and splits, and its cached blocks of tokens."""
