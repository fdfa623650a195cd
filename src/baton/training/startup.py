"""Rank 0's work before training: pin the inputs, and store the config."""

import glob
import logging
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from baton.config import identity
from baton.config.schema import Config
from baton.data.chat.template import with_template
from baton.data.corpus.manifest import pin_corpus
from baton.data.tokenizer import Tokenizer, is_at_hand, load_tokenizer
from baton.errors import InputError
from baton.inference.pretrained import Pretrained, open_pretrained
from baton.models import cost
from baton.models.hf.settings import ModelSettings
from baton.runs import stored_config
from baton.runs.checkers import BY_MANIFEST, Checkers
from baton.runs.checkpoints import Checkpoint, Progress, find_checkpoint, saved_steps
from baton.runs.directory import Run

log = logging.getLogger(__name__)

_LARGE_VOCABULARY = 2**17


@dataclass
class Startup:
    """What every rank needs to begin."""

    config: Config
    checkpoint: Checkpoint | None
    pin: dict[str, Any]
    # Opened once for all ranks, since `init_from` may name a run that is still saving.
    source: Pretrained | None = None
    base: ModelSettings | None = None  # those of `init_from`, which a checkpoint carries on
    # In a branch's replay: where `config` ends, and what the parent logged until then.
    last_step: int | None = None
    logged_by_parent: dict[int, list[str]] = field(default_factory=dict)
    # At a branch point: the configs that end here, and what the change does to the data.
    earlier: list[Config] = field(default_factory=list)
    moved_to: Progress | None = None
    validates_anew: bool = False

    @property
    def progress(self) -> Progress:
        return self.moved_to or (self.checkpoint.progress() if self.checkpoint else Progress())

    def transformers_folder(self) -> Path | None:
        """Where the config of a model of `transformers` is, if not at `model.name`."""
        if self.checkpoint and self.config.model.is_transformers:
            return self.checkpoint.path / "transformers"
        return self.source.transformers_folder() if self.source else None

    def tokenizer(self) -> Tokenizer:
        """A run keeps the tokenizer it began with, and needs no network for it."""
        data = self.config.datamodule
        name = self.source.tokenizer if self.source else data.tokenizer
        tokenizer = load_tokenizer(str(self.checkpoint.tokenizer_dir) if self.checkpoint else name)
        if data.order == 1 and not (self.source or self.checkpoint):  # which trains with no BOS
            tokenizer = tokenizer.for_new_model(keeps_bos=False)
        return with_template(tokenizer) if data.has_chat else tokenizer


def verified_source(path: str | None, checkers: Checkers) -> Checkpoint | None:
    """The checkpoint that `init_from` names, if it names one, with its weights checked."""
    return find_checkpoint(Path(path).expanduser(), checkers) if path else None


def pin_inputs(
    config: Config,
    checkpoint: Checkpoint | None,
    preparing: bool = False,
    verified: Checkpoint | None = None,
    pin: dict[str, Any] | None = None,
) -> Startup:
    """Fetch what a new run needs, or check that a resumed one still has the same inputs.

    `pin` is the corpus that it must have, where that is not the checkpoint's.
    """
    name = config.datamodule.tokenizer
    source = None
    if config.init_from and not checkpoint:
        path = verified.path if verified else config.init_from
        any_family = config.model.is_transformers
        source = open_pretrained(path, any_family=any_family, checkers=BY_MANIFEST)
    tokenizer = Startup(config, checkpoint, {}, source).tokenizer()
    is_users_folder = Path(name).is_absolute() and Path(name).exists() and not config.init_from
    if checkpoint and is_users_folder and load_tokenizer(name).fingerprint != tokenizer.fingerprint:
        raise InputError(
            f"datamodule.tokenizer={name} is not the tokenizer that this run began with. "
            f"That one is in {checkpoint.tokenizer_dir}."
        )
    config = with_vocabulary(config, tokenizer)
    base = ModelSettings.of_base(checkpoint) if checkpoint else None
    if source:
        source.fetch()
        base = source.settings(tokenizer)
    if config.datamodule.node:
        return Startup(config, checkpoint, {}, source, base)
    if checkpoint:
        _require_its_files(config)
    previous = pin or (checkpoint.pin() if checkpoint else None)
    data = replace(config.datamodule, order=config.datamodule.order or _order_so_far(config))
    pin = pin_corpus(data, tokenizer, previous, preparing=preparing)
    config = replace(config, datamodule=replace(data, order=pin["version"]))
    return Startup(config, checkpoint, pin, source, base)


def _order_so_far(config: Config) -> int | None:
    """A run keeps its order, even one that has to begin again. Release 1 stored none."""
    run = Run.of(config) if config.run_dir else None
    stored = stored_config.stored_config(run) if run and run.has_work() else None
    return (stored.datamodule.order or 1) if stored else None


def _require_its_files(config: Config) -> None:
    for name, place in identity.movable_paths(config).items():
        if name != "datamodule.tokenizer" and not (Path(place).exists() or glob.has_magic(place)):
            advice = stored_config.resume_command(config, f"{name}=NEW_PLACE")
            if Run.of(config).origin():  # which may have been begun just now, and will not stay
                advice = f"add {name}=NEW_PLACE to the command."
            raise InputError(f"No files matched {name}={place}. If they have moved: {advice}")


def with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise InputError(
            f"model.vocab_size={size} is less than the tokenizer's {tokenizer.vocab_size} tokens."
        )
    return replace(config, model=replace(config.model, vocab_size=size))


def with_likely_vocabulary(config: Config) -> Config:
    """For estimates. Where the tokenizer is not at hand, they err on the large side."""
    stored, name = stored_config.stored_config(Run.of(config)), config.datamodule.tokenizer
    size = config.model.vocab_size or (stored and stored.model.vocab_size)
    if not (size or is_at_hand(name)):  # a run has its own copy, should the original be gone
        copies = (each.tokenizer_dir for each in saved_steps(Run.of(config).checkpoints).values())
        name = str(next(filter(Path.exists, copies), name))
    if not size and (is_at_hand(name) or config.model.is_transformers):  # which checks the size
        size = load_tokenizer(name).vocab_size
    return replace(config, model=replace(config.model, vocab_size=size or _LARGE_VOCABULARY))


def changed_callbacks(config: Config) -> str | None:
    run = Run.of(config)
    stored = stored_config.stored_config(run) if run.has_checkpoint() else None
    if not (changed := stored and identity.callback_changes(stored, config)):
        return None
    return (
        f"The callbacks are not those that the run had ({identity.describe(changed)}). If one "
        "alters the training, give it `changes_result: true`, and it will name a run of its own."
    )


def open_run(run: Run, config: Config, startup: Startup) -> None:
    progress = startup.progress
    lengthened = stored_config.check_run(config)
    if startup.checkpoint:
        log.info("Run %s: resuming from step %d.", run, progress.step)
        _mention_moves(run, config)
    else:
        source = f", with the weights of {config.init_from}" if config.init_from else ""
        log.info("Run %s: starting from step 0%s.", run, source)
        stored_config.mention_shorter_twins(config)
    if lengthened:
        log.info(
            "Extending the run (%s). %s",
            identity.describe(lengthened),
            _schedule(lengthened, startup),
        )
    stored_config.store_config(config)


def _mention_moves(run: Run, config: Config) -> None:
    before = identity.movable_paths(stored_config.stored_config(run) or config)
    for name, place in identity.movable_paths(config).items():
        if before.get(name, place) != place:
            log.info("%s has moved from %s to %s.", name, before[name], place)


def _schedule(lengthened: identity.Changes, startup: Startup) -> str:
    name = startup.config.scheduler.name
    if name == "constant" or startup.config.scheduler.node or "trainer.max_steps" not in lengthened:
        return "The learning-rate schedule stays as it was."
    return (
        f"From step {startup.progress.step + 1} the learning rate follows the {name} schedule of "
        f"a {startup.config.trainer.max_steps}-step run, so it rises again if it had decayed."
    )


def checkpoints_need(run: Run, config: Config) -> int:
    """The bytes that the run's checkpoints will take, beyond what they take now."""
    keep, steps = config.checkpoint, config.trainer.max_steps or 0
    # One more than is kept, since the oldest goes only once the newest is whole.
    count = keep.keep_last + 1 + keep.keep_best + steps // (keep.keep_every_n_steps or steps + 1)
    return max(1, count - len(saved_steps(run.checkpoints))) * cost.checkpoint_bytes(config)


def warn_if_disk_is_short(run: Run, config: Config) -> None:
    if (needed := checkpoints_need(run, config)) > (free := shutil.disk_usage(run.path).free):
        log.warning(
            "The checkpoints will need %.3g GB more, and the disk has %.3g GB free. "
            "Make room, or lower checkpoint.keep_last.",
            needed / 1e9,
            free / 1e9,
        )
