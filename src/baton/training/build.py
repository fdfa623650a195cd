"""The one pipeline that builds every network for training.

1. construct, without memory where the class allows it     `NetworkBuilder(...)`
2. transform, as the config says
3. the callbacks' `setup`, which may freeze or wrap layers
4. recompute, compile, shard                               `NetworkBuilder.finish`
5. allocate, and then initialise or load, each rank its own shard
"""

from collections.abc import Iterable

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from baton.config.schema import Config, TrainerConfig
from baton.errors import InputError
from baton.inference.pretrained import ANY_FAMILY, Pretrained, open_pretrained
from baton.models import skeleton
from baton.models.hf.llama import UnsupportedModel
from baton.models.init import with_late_layers
from baton.models.kinds import network_around, network_for
from baton.models.network import Network
from baton.models.transforms import apply_transforms
from baton.parallel.dims import ParallelDims
from baton.parallel.parallelize import Placement
from baton.runs.checkpoints import Checkpoint


class NetworkBuilder:
    def __init__(
        self, config: Config, source: Pretrained | None, checkpoint: Checkpoint | None
    ) -> None:
        """Construct and transform `network`.

        `source` is what `init_from` names. With a `checkpoint`, Lightning will load the weights.
        """
        self._config = config
        self._source = None if checkpoint else source
        self._needs_values = checkpoint is None
        stored = checkpoint or (source.source if source else None)
        self.network = network_for(config.model, config.datamodule.seq_len, config.seed, stored)
        self.network.construct()
        apply_transforms(self.network, config)
        weights = dict(self.network.module.named_parameters())
        self._first_names = {weight: name for name, weight in weights.items()}
        self._unfilled = [name for name, weight in weights.items() if weight.is_meta]
        self._versions = {weights[name]: weights[name]._version for name in self._unfilled}

    def prepare_for(self, callbacks: Iterable[Callback]) -> None:
        """If a user's callback has a `setup`, let it see real weights, unless they are too many."""
        if not any(
            _is_users(each) and is_overridden("setup", each, Callback) for each in callbacks
        ):
            return
        if sum(weight.numel() for weight in self._versions) <= skeleton.PIECE_PARAMETERS:
            self._fill_on_host()

    def finish(self, module: nn.Module, placement: Placement) -> Network:
        """Run the remaining steps on `module`, which a callback may have put in place."""
        self._refuse_lost_changes(module)
        if module is not self.network.module:
            self._fill_on_host()
            self.network = network_around(module, self._config.model, self.network.seq_len)
        network = self.network
        network.note_layers()
        # A wrapped layer's weights have new names. Ask now, since FSDP replaces the parameters.
        renamed = {
            name: self._first_names.get(weight, name) for name, weight in module.named_parameters()
        }
        placement.recompute(network)
        placement.compile(network)
        placement.shard(network)
        network.allocate(placement.device)
        if self._needs_values:
            self._fill(renamed)
        return network

    def _fill_on_host(self) -> None:
        self.network.allocate(torch.device("cpu"))
        self._fill({})
        self._needs_values, self._source, self._unfilled, self._versions = False, None, [], {}

    def _fill(self, renamed: dict[str, str]) -> None:
        """Load what the source has, and initialise the other weights that have no values yet."""
        module = self.network.module
        missing = set(self._unfilled)
        if self._source:
            state = {renamed.get(name, name): value for name, value in module.state_dict().items()}
            missing -= set(self._source.load_into(self.network, state))
        weights = {renamed.get(name, name): value for name, value in module.named_parameters()}
        if missing:
            self.network.initialize({name: weights[name] for name in weights if name in missing})

    def _refuse_lost_changes(self, module: nn.Module) -> None:
        for name, weight in module.named_parameters():
            if weight.is_meta and self._versions.get(weight) != weight._version:
                raise InputError(
                    f"A callback's `setup` has set {name}, but a network of this size is still on "
                    "the meta device then. Create new layers with device='cpu', and change "
                    "existing weights in `on_train_start`."
                )

    def finish_lightning_module(
        self, settings: TrainerConfig, dims: ParallelDims, device: torch.device
    ) -> LightningModule:
        """Arrange the remaining steps for a network that is a LightningModule, and return it.

        Lightning replicates it, unless it shards itself or `trainer.strategy` asks for FSDP.
        """
        network = self.network
        module = network.module
        assert isinstance(module, LightningModule)
        if self._source:
            with_late_layers(module)
            self._fill_on_host()
        network.note_layers()
        shards_itself = is_overridden("configure_model", module)
        if shards_itself or dims.world_size == 1 or settings.strategy in ("auto", "ddp"):
            placement = Placement.of(settings, device, ParallelDims())
            if network.blocks:
                placement.recompute(network)
                placement.compile(network)
            return module
        _submodules_to_shard(module, settings.strategy)  # refuse now, and not inside `fit`
        placement = Placement.of(settings, device, dims)
        pending = [placement]

        def configure_model() -> None:
            # Lightning calls this after the callbacks' `setup`, and perhaps more than once.
            if not pending:
                return
            pending.clear()
            for child in _submodules_to_shard(module, settings.strategy):
                part = Network(network.config, network.seq_len)
                part.module = child
                placement.recompute(part)
                placement.compile(part)
                placement.shard(part, stays_gathered=False)
            module.to(device)
            network.note_layers()

        module.configure_model = configure_model  # type: ignore[method-assign]
        return module


def load_frozen(placement: Placement, name: str, trust_code: bool = False) -> Network:
    """Load a model that an objective needs besides the student, sharded as that is."""
    try:
        source = open_pretrained(name, trust_code)
    except UnsupportedModel:
        source = open_pretrained(name, into=ANY_FAMILY)
    network = source.construct()
    network.module.requires_grad_(False)
    placement.shard(network, stays_gathered=False)
    network.allocate(placement.device)
    source.fill(network)
    return network


def _is_users(callback: Callback) -> bool:
    return not type(callback).__module__.startswith(("baton.", "lightning."))


def _submodules_to_shard(module: LightningModule, strategy: str) -> list[nn.Module]:
    """A LightningModule's steps call its submodules, and not its `forward`, so each is a root."""
    children: list[nn.Module] = []
    for child in module.children():
        children += child if isinstance(child, nn.ModuleList) else [child]
    counts = [len(list(child.parameters())) for child in children]
    if sum(counts) != len(list(module.parameters())):
        raise InputError(
            f"trainer.strategy={strategy} shards each submodule of `model` by itself, but "
            "it has weights outside them or tied between them. Shard it in its configure_model."
        )
    return [child for child, count in zip(children, counts, strict=True) if count]
