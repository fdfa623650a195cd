# 1.1B parameters with GPT-2's tokenizer.
dim: 2048
n_layers: 20
n_heads: 16
n_kv_heads: 4
mlp_dim: 5632
tie_embeddings: false
