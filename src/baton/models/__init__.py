"""The networks, their loss and first weights, and Hugging Face conversion, in plain torch."""
