# 39M parameters with GPT-2's tokenizer.
dim: 384
n_layers: 12
n_heads: 6
n_kv_heads: 3
mlp_dim: 1024
tie_embeddings: true
