# 0.8M parameters with the byte tokenizer.
dim: 128
n_layers: 4
n_heads: 4
n_kv_heads: 2
mlp_dim: 384
tie_embeddings: false
