"""Choosing the `Network` for a model. No other code needs to know which kind it has."""

from torch import nn

from baton.config import targets
from baton.config.schema import ModelConfig
from baton.models.gpt import GPT
from baton.models.gpt_network import GPTNetwork
from baton.models.hf.files import ModelFiles
from baton.models.inner_gpt import original_class
from baton.models.network import Network
from baton.runs.checkpoints import Checkpoint


def network_for(
    config: ModelConfig, seq_len: int, seed: int, source: Checkpoint | ModelFiles | None = None
) -> Network:
    """Return the network that `config` describes, not yet built.

    The class that `model._target_` names may choose its kind, in its attribute `network_class`.
    """
    kind: type[Network] = GPTNetwork
    if config.node:
        kind = getattr(targets.locate("model", config.node), "network_class", Network)
    return kind(config, seq_len, seed, source)


def network_around(module: nn.Module, config: ModelConfig, seq_len: int) -> Network:
    """Return a network for a module that is already built."""
    if isinstance(module, GPT) and original_class(module) is GPT:
        network: Network = GPTNetwork(module.config, seq_len)
    else:
        network = getattr(module, "network_class", Network)(config, seq_len)
    network.module = module
    return network
