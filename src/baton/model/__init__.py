"""The network, its loss, sampling and Hugging Face conversion, in plain torch."""
