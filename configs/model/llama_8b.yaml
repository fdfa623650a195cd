# Llama 3 8B's blocks: 8.0B parameters with its tokenizer, 7.4B with GPT-2's.
dim: 4096
n_layers: 32
n_heads: 32
n_kv_heads: 8
mlp_dim: 14336
tie_embeddings: false
rope_theta: 500000.0
