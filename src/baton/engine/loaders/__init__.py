"""Resuming any data loader at the batch where it stopped."""
