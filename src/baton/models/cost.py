"""What a model costs in parameters, arithmetic and memory, worked out from its config alone."""

import math
from dataclasses import dataclass, replace

from baton.config.schema import Config, ModelConfig, TrainerConfig

# Logits in one chunk of the fused loss. A GPU needs large products to stay busy.
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
# The rest is left for fragmentation, and for the estimate's own error.
_USABLE_SHARE = 0.8
# Past this many tokens a forward pass gets no faster, only larger.
ENOUGH_TOKENS = {"cpu": 2**12, "cuda": 2**16}
# Under FSDP a pass may shrink to this many, to make room for what it would otherwise send again.
_FEWEST_TOKENS = 2**13
# The kinds of memory that are free between two steps.
_FREED = ("activations", "loss", "kept unsharded")


@dataclass(frozen=True)
class Hardware:
    """What one rank has to work with."""

    device_type: str
    memory: int
    bf16: bool
    world_size: int
    shards: int

    @classmethod
    def of(
        cls, trainer: TrainerConfig, device_type: str, memory: int, ranks: int, a_node: int
    ) -> "Hardware":
        """A precision that is still `auto` is taken as bf16 on any GPU."""
        is_auto = trainer.precision == "auto" and device_type == "cuda"
        bf16 = is_auto or trainer.precision == "bf16-mixed"
        return cls(device_type, memory, bf16, ranks, trainer.shards(ranks, a_node))


@dataclass(frozen=True)
class Unsharded:
    """The shares of the weights and of the gradients that FSDP keeps whole through a step."""

    weights: float = 0.0
    gradients: float = 0.0


def block_matrices(model: ModelConfig) -> int:
    attention = 2 * (model.n_heads + model.n_kv_heads) * model.head_width
    return model.dim * (attention + 3 * model.mlp_dim)


def embedding_size(model: ModelConfig) -> int:
    assert model.vocab_size, "the tokenizer gives the vocabulary's size"
    return model.vocab_size * model.dim


def parameters(model: ModelConfig) -> int:
    """Without the vocabulary's padding."""
    if model.counted_parameters is not None:
        return model.counted_parameters
    block = block_matrices(model) + 2 * model.dim + 2 * model.head_width * model.qk_norm
    return model.n_layers * block + model.dim + embedding_size(model) * (2 - model.tie_embeddings)


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Forward and backward. Attention counts only the half that the causal mask leaves."""
    if model.node:  # as if each parameter met each token once
        return 6 * parameters(model)
    attention = model.n_heads * model.head_width * seq_len
    stock = replace(model, block=None, attention=None, mlp=None, norm=None, counted_parameters=None)
    added = parameters(model) - parameters(stock)  # by a user's parts
    matrices = model.n_layers * block_matrices(model) + embedding_size(model) + added
    return 6 * (matrices + model.n_layers * attention)


def optimizer_bytes(config: Config) -> int:
    """Two fp32 moments a parameter, or one where Muon applies."""
    applies = config.optimizer.name == "muon" and config.model.is_stock
    muon = config.model.n_layers * block_matrices(config.model) * applies
    return 8 * parameters(config.model) - 4 * muon


def checkpoint_bytes(config: Config) -> int:
    return 4 * parameters(config.model) + optimizer_bytes(config)


def memory(config: Config, hardware: Hardware, micro_batch_size: int) -> dict[str, int]:
    """One rank's peak in bytes, by kind."""
    kinds = _step_memory(config, hardware, micro_batch_size)
    kept = unsharded(config, hardware, micro_batch_size)
    if kept.weights:
        each = kept.weights * (2 if hardware.bf16 else 4) + kept.gradients * 4
        kinds["kept unsharded"] = int(each * parameters(config.model))
    if (more := sample_bytes(config, hardware) - sum(kinds.get(kind, 0) for kind in _FREED)) > 0:
        kinds["more for a sample"] = more
    return kinds


def unsharded(config: Config, hardware: Hardware, micro_batch_size: int | None) -> Unsharded:
    """What there is room for beside a micro-batch, in whole percent.

    Weights come first: for each byte kept they save two on the network, and gradients save one.
    Like the micro-batch, this rests on the device's total memory, so each resume picks the same.
    """
    data, wanted = config.datamodule, config.trainer.keep_unsharded
    if hardware.shards == 1 or wanted is False or not micro_batch_size:
        return Unsharded()
    if not data.node and micro_batch_size * hardware.world_size >= data.batch_size:
        return Unsharded()  # a step is one micro-batch
    if wanted:
        room = math.inf
    elif data.node:  # whose batches take an unknown amount of memory
        room = 0
    else:
        used = sum(_step_memory(config, hardware, micro_batch_size).values())
        room = _USABLE_SHARE * hardware.memory - used
    count, width = parameters(config.model), 2 if hardware.bf16 else 4
    weights = _whole_percent(room / (width * count))
    gradients = _whole_percent((room - width * count) / (4 * count))
    # In a user's network a weight may first be used in the last micro-batch. Its gradient is then
    # bf16 while the kept ones are fp32, and FSDP refuses to reduce the two together.
    return Unsharded(weights, gradients if config.model.is_stock else 0.0)


def _whole_percent(share: float) -> float:
    return math.floor(100 * min(1, max(0, share))) / 100


def sample_bytes(config: Config, hardware: Hardware) -> int:
    """The weights that stay gathered during a sample: all, or what there is room for."""
    if not (_gathers(config, hardware) and config.trainer.sample_tokens):
        return 0
    kinds = _step_memory(config, hardware, 1)
    held = sum(size for kind, size in kinds.items() if kind not in _FREED)
    room = max(0, int(_USABLE_SHARE * hardware.memory) - held)
    return min(room, parameters(config.model) * (2 if hardware.bf16 else 4))


def _gathers(config: Config, hardware: Hardware) -> bool:
    """Whether FSDP holds the network, as it does a user's even with shards of one rank."""
    return hardware.shards > 1 or (hardware.world_size > 1 and not config.model.is_stock)


def _step_memory(config: Config, hardware: Hardware, micro_batch_size: int) -> dict[str, int]:
    count = parameters(config.model)
    model = _likely_shape(config.model) if config.model.node else config.model
    width = 2 if hardware.bf16 else 4
    tokens = micro_batch_size * config.datamodule.seq_len
    heads = (model.n_heads + model.n_kv_heads) * model.head_width
    # The numbers that one block keeps for the backward pass, for each token.
    block = 4 * model.dim + heads * (2 + model.qk_norm) + 4 * model.mlp_dim
    kept, trainer = block, config.trainer
    if trainer.activation_checkpointing:
        kept = model.dim
    elif trainer.compiles(hardware.device_type):  # only the results of matrix products
        kept = 2 * model.dim + 2 * heads + 2 * model.mlp_dim
    logits = min(CHUNK_LOGITS[hardware.device_type], tokens * embedding_size(model) // model.dim)
    if config.model.node:  # it makes all of its logits, which the loss copies
        logits = 3 * tokens * (model.vocab_size or 0)
    if _gathers(config, hardware):  # the embedding and two blocks, gathered, with their gradients
        gathered = max(0, count - (model.n_layers - 2) * block_matrices(model))
        working = gathered * (2 * width + 4)
    else:
        working = 2 * count * hardware.bf16
    kinds = {
        "weights": 4 * count // hardware.shards,
        "gradients": 4 * count // hardware.shards,
        "optimizer": optimizer_bytes(config) // hardware.shards,
        "working copies": working,
        "activations": tokens * width * (model.n_layers * kept + block),
        "loss": logits * (6 if hardware.bf16 else 4) + 4 * embedding_size(model),
        "runtime": 2**30 if hardware.device_type == "cuda" else 450 * 2**20,
    }
    if hardware.device_type == "cpu" and config.checkpoint.asynchronous:
        kinds["checkpoint copy"] = _copy_bytes(config, hardware.shards, hardware.world_size)
    return kinds


def _copy_bytes(config: Config, shards: int, ranks: int) -> int:
    """The most that a rank copies aside for a save. Replicas divide whole tensors among them."""
    model = _likely_shape(config.model) if config.model.node else config.model
    largest = 4 * max(embedding_size(model), model.dim * model.mlp_dim)
    size = checkpoint_bytes(config)
    return min(size // shards, size // ranks + largest // shards)


def _likely_shape(model: ModelConfig) -> ModelConfig:
    """A usual transformer of that many parameters stands in for a network that is not Baton's."""
    layers = max(2, round((parameters(model) / (12 * 64**2)) ** (1 / 3)))
    return ModelConfig(64 * layers, layers, layers, layers, None, 256 * layers, model.vocab_size)


def host_memory(config: Config, shards: int, ranks: int) -> dict[str, int]:
    """The peak of a rank that trains on a GPU, in bytes of the host's memory, by kind."""
    return {
        # Allowances, with room to spare: a job that passes its memory is killed.
        "torch, CUDA and data": 5 * 2**30,
        "compiler": 2 * 2**30 * config.trainer.compiles("cuda"),
        "checkpoint copy": _copy_bytes(config, shards, ranks),
    } | ({"building the model": 4 * parameters(config.model)} if config.model.node else {})


def fits(config: Config, hardware: Hardware, micro_batch_size: int) -> bool:
    return sum(memory(config, hardware, micro_batch_size).values()) <= (
        _USABLE_SHARE * hardware.memory
    )


def micro_batch_size(config: Config, hardware: Hardware) -> int:
    """The stated size, or the largest that fits and splits a rank's share of the batch evenly.

    Under FSDP a smaller one is taken if the memory that it frees spares the network some traffic.
    It rests on the device's total memory and not on what is free, so each resume picks the same.
    """
    data = config.datamodule
    rows = -(-data.batch_size // hardware.world_size)
    if data.micro_batch_size:
        return min(rows, data.micro_batch_size)
    enough = ENOUGH_TOKENS[hardware.device_type] // data.seq_len
    sizes = {-(-rows // passes) for passes in range(1, rows + 1)}
    # Equal shares take equal passes, which compile once. An unequal share may well be a prime.
    if data.batch_size % hardware.world_size == 0:
        sizes = {size for size in sizes if rows % size == 0}
    fitting = [size for size in sizes if size <= enough and fits(config, hardware, size)]
    largest = max(fitting, default=1)
    if largest == rows or hardware.shards == 1:
        return largest
    efficient = [size for size in fitting if size * data.seq_len >= _FEWEST_TOKENS] or [largest]
    return min(efficient, key=lambda size: (_traffic(config, hardware, rows, size), -size))


def _traffic(config: Config, hardware: Hardware, rows: int, size: int) -> float:
    """The bytes that FSDP gathers and reduces for each parameter, in a step of several passes."""
    kept, width = unsharded(config, hardware, size), 2 if hardware.bf16 else 4
    each_pass = 2 * width * (1 - kept.weights) + 4 * (1 - kept.gradients)
    return -(-rows // size) * each_pass + width * kept.weights + 4 * kept.gradients
