# GPT-2 small's size: 124M parameters with its tokenizer.
dim: 768
n_layers: 12
n_heads: 12
n_kv_heads: 12
mlp_dim: 2048
tie_embeddings: true
