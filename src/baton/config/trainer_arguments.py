"""The arguments of Lightning's Trainer that are not config keys, as `+trainer.NAME=` takes them."""

from typing import Any

from baton.errors import InputError

# These name the run.
CHANGE_RESULT = (
    "min_epochs",
    "min_steps",
    "gradient_clip_algorithm",
    "accumulate_grad_batches",
    "limit_train_batches",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
    "use_distributed_sampler",
    "sync_batchnorm",
)
OPERATIONAL = (
    "limit_val_batches",
    "limit_test_batches",
    "limit_predict_batches",
    "check_val_every_n_epoch",
    "num_sanity_val_steps",
    "enable_progress_bar",
    "enable_model_summary",
    "enable_autolog_hparams",
    "benchmark",
    "inference_mode",
    "profiler",
    "detect_anomaly",
    "plugins",
    "model_registry",
)
REFUSED = {
    "logger": "Use the `logger` group.",
    "callbacks": "Use the `callbacks` group.",
    "default_root_dir": "It is `run_dir`.",
    "enable_checkpointing": "A run is always saved; the `checkpoint` keys say how often.",
    "barebones": "A run is always saved and logged; logger=none leaves only metrics.csv.",
    "fast_dev_run": "For a short trial use experiment=debug, or trainer.max_steps=1.",
}
_EPOCHS = "An epoch is one pass over the corpus; trainer.max_steps shortens a run."
# Refused with Baton's own text data, and passed on with a datamodule of the user's.
NEED_OWN_DATA = {
    "accumulate_grad_batches": "datamodule.batch_size is the whole step's, and is taken "
    "datamodule.micro_batch_size at a time.",
    "limit_train_batches": _EPOCHS,
    "overfit_batches": _EPOCHS,
    "reload_dataloaders_every_n_epochs": _EPOCHS,
}
NAMES = (*CHANGE_RESULT, *OPERATIONAL, *REFUSED)


def check(arguments: dict[str, Any], own_data: bool) -> None:
    reasons = REFUSED | ({} if own_data else NEED_OWN_DATA)
    for name in arguments.keys() & reasons:
        raise InputError(f"trainer.{name} is refused. {reasons[name]}")
