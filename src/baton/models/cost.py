"""A network's parameters and arithmetic, from its config. Imports no torch."""

from baton.config.schema import Config, ModelConfig

# Logits in one chunk of the loss. A GPU needs large products to stay busy.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


def block_matrices(model: ModelConfig) -> int:
    """Count the numbers in the matrices of one stock block."""
    attention = 2 * (model.n_heads + model.n_kv_heads) * model.head_width
    return model.dim * (attention + 3 * model.mlp_dim)


def embedding_size(model: ModelConfig) -> int:
    assert model.vocab_size, "the tokenizer gives the vocabulary's size"
    return model.vocab_size * model.dim


def parameters(model: ModelConfig) -> int:
    """Count the parameters, without the vocabulary's padding."""
    if model.size:
        return model.size.parameters
    norms = 2 * model.dim
    if model.qk_norm:
        norms += 2 * model.head_width
    tables = 1 if model.tie_embeddings else 2
    blocks = model.n_layers * (block_matrices(model) + norms)
    return blocks + model.dim + tables * embedding_size(model)


def trainable_parameters(model: ModelConfig) -> int:
    return model.size.trainable if model.size else parameters(model)


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Count both passes. Attention counts only the half that the causal mask leaves."""
    if model.size:
        return model.size.flops_per_token
    attention = model.n_heads * model.head_width * seq_len
    return 6 * (model.n_layers * (block_matrices(model) + attention) + embedding_size(model))


def estimated_flops_per_token(model: ModelConfig, count: int, seq_len: int) -> int:
    """Estimate them for a network of `count` parameters whose code cannot be run here."""
    if model.node:  # as if each parameter met each token once
        return 6 * count
    added = count - parameters(model)  # by a user's parts
    return flops_per_token(model, seq_len) + 6 * added


def optimizer_bytes(config: Config) -> int:
    """A trainable parameter has two fp32 moments, or one where Muon applies."""
    model = config.model
    trainable = trainable_parameters(model)
    under_muon = 0
    if config.optimizer.name == "muon" and model.is_stock and not config.freeze:
        under_muon = model.n_layers * block_matrices(model)
    return 8 * trainable - 4 * under_muon


def checkpoint_bytes(config: Config) -> int:
    return 4 * parameters(config.model) + optimizer_bytes(config)
