# Two small layers, for trying things out.
dim: 32
n_layers: 2
n_heads: 4
n_kv_heads: 2
mlp_dim: 64
tie_embeddings: true
