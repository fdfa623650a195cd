"""Trying a config's own classes before anything starts. A config with none imports no torch."""

from pathlib import Path

from baton.config.parse import own_nodes
from baton.config.schema import Config
from baton.config.targets import check_modules
from baton.inference.pretrained import open_pretrained
from baton.launch import tasks
from baton.runs.checkers import BY_MANIFEST
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.training.startup import with_likely_vocabulary

_SHIPPED = {
    "baton.api.HpcCheckpoint": {"_target_"},
    "baton.training.loggers.TensorBoard": {"_target_", "run_dir"},
}


def check_classes(config: Config) -> None:
    check_modules(config)
    tasks.selections(config)
    nodes = own_nodes(config).values()
    if any(node.keys() != _SHIPPED.get(node["_target_"]) for node in nodes):
        from baton.training.classes import try_classes

        try_classes(with_likely_vocabulary(config), transformers_folder(config))
    if config.trainer.more:
        from baton.training.assembly import try_trainer_arguments

        try_trainer_arguments(config)


def for_estimates(config: Config) -> Config:
    """With the sizes of its vocabulary and its network, as far as they can be known here."""
    config = with_likely_vocabulary(config)
    if config.model.is_stock:
        return config
    from baton.training.classes import with_count

    return with_count(config, transformers_folder(config))


def transformers_folder(config: Config) -> Path | None:
    if not config.model.is_transformers:
        return None
    for checkpoint in saved_steps(Run.of(config).checkpoints).values():
        if (checkpoint.path / "transformers" / "config.json").exists():
            return checkpoint.path / "transformers"
    if config.init_from:
        source = open_pretrained(config.init_from, any_family=True, checkers=BY_MANIFEST)
        return source.transformers_folder()
    return None
