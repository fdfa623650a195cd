"""What a user is told when an attempt ends."""

import errno
import logging
import os
import re
import shutil
import sys
import textwrap
import traceback
from contextlib import suppress
from pathlib import Path

from baton.cancellation import Cancelled, CancelScope
from baton.config import identity
from baton.config.schema import Config
from baton.engine import signals
from baton.engine.failures import is_nccl_error, is_out_of_memory, one_line
from baton.engine.watchdog import Watchdog
from baton.errors import InputError
from baton.parallel.rendezvous import NCCL_FAILED
from baton.runs import stored_config
from baton.runs.attempts import Attempt
from baton.runs.checkpoints import Checkpoint
from baton.runs.directory import Run, as_typed
from baton.runs.log_dirs import known_log_dirs
from baton.training.startup import changed_callbacks, pin_inputs

log = logging.getLogger(__name__)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG)
_COMPILE_ERRORS = ("InductorError", "BackendCompilerFailed", "TritonMissing", "GPUTooOldForTriton")
_NO_COMPILER = re.compile(r"(C|C\+\+) compiler|Python\.h|gcc|g\+\+")


def after_finish(config: Config, attempt: Attempt, sample: str) -> None:
    run, needs_trust = Run.of(config), not (config.model.is_stock or config.model.is_transformers)
    loss = "" if attempt.val_loss is None else f", with a validation loss of {attempt.val_loss:.4f}"
    log.info("Finished at step %d%s.", attempt.step, loss)
    if sample:
        log.info("A sample:\n")
        print(sample, flush=True)
        log.info("%s", sample, extra={"file_only": True})
    folder = next(filter(run.path.is_relative_to, known_log_dirs()), run.path)
    how = "--chat --interactive" if config.datamodule.has_chat else "--prompt 'The '"
    commands = [
        f"baton generate {run} {how}" + " --trust_code" * needs_trust,
        f"tensorboard --logdir {as_typed(folder)}",
    ]
    if attempt.max_steps == attempt.step and not config.branch.cooldown:  # more would undo it
        commands.append(
            stored_config.resume_command(config, f"trainer.max_steps={2 * attempt.step}")
        )
    log.info("\nNext:%s", "".join(f"\n  {_scripts()}{command}" for command in commands))


def mention_new_inputs(
    config: Config, checkpoint: Checkpoint, watchdog: Watchdog | None = None
) -> None:
    """For a run that was finished already: the user may have meant to train on what is new."""

    def on_heartbeat() -> None:
        if watchdog:
            watchdog.feed(starting=True)
        if signals.received():
            raise Cancelled

    if change := changed_callbacks(config):
        log.warning("%s", change)
    try:
        with suppress(Cancelled), CancelScope(on_heartbeat):
            pin_inputs(config, checkpoint)
    except InputError as error:
        log.warning("%s", error)


def how_to_continue(config: Config) -> str:
    """A path that belongs to this job will be another in the next one, or gone."""
    run, movable = Run.of(config), identity.movable_paths(config)
    if not (run.path / stored_config.FILE).exists():
        return "run the same command again"
    values = identity.result_values(config) | movable
    passing = {name: value for name, value in values.items() if _is_this_jobs(value)}
    # A corpus may move, but its files' names are part of it.
    moving = [
        name
        for name, place in movable.items()
        if name in passing and not (Path(place).is_file() and _has_job_id(Path(place).name))
    ]
    resume = _scripts() + stored_config.resume_command(config, *(f"{n}=NEW_PLACE" for n in moving))
    if needed := sorted(passing.keys() - {*moving, "init_from"}):
        return f"keep {', '.join(passing[name] for name in needed)} in place, and run: {resume}"
    # A run that Baton named after its data is found again. One that the user named is not.
    is_named_by_job = _has_job_id(str(run).partition("datamodule.")[0])
    if "init_from" in passing or is_named_by_job:
        return f"run: {resume}"
    return f"run the same command again, or: {resume}"


def _is_this_jobs(value: object) -> bool:
    if not isinstance(value, str) or "/" not in value:
        return False
    scratch = os.environ.get("SLURM_TMPDIR")
    return _has_job_id(value) or bool(scratch and Path(value).absolute().is_relative_to(scratch))


def _has_job_id(text: str) -> bool:
    return os.environ.get("SLURM_JOB_ID") in re.findall(r"\d+", text)


def known_cause(error: Exception) -> str | None:
    """A message for the failures whose traceback would not help."""
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"{error}. Make room or mend the folder, and the run can resume."
    nccl = f"{NCCL_FAILED}: {one_line(error)} " if is_nccl_error(error) else ""
    if is_out_of_memory(error):
        return (
            f"{nccl}Out of memory. Lower datamodule.micro_batch_size, set "
            "trainer.activation_checkpointing=true, raise trainer.devices, or under FSDP set "
            "trainer.keep_unsharded=false; the batches stay the same. `baton plan` estimates "
            "what fits."
        )
    if nccl:
        return f"{nccl}With NCCL_DEBUG=INFO it says more; NCCL_SOCKET_IFNAME chooses its interface."
    if "does not have a deterministic implementation" in str(error):
        return (
            f"{str(error).split(' does not have')[0]} has no GPU kernel that repeats bit for bit. "
            "Avoid it, or set trainer.deterministic=false, and a resume will differ by rounding."
        )
    frames = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if frames and "/distributed/tensor/" in frames[-1] and any("/optim/" in f for f in frames[-8:]):
        return (
            f"optimizer: it uses an operation that sharded weights lack ({one_line(error)[:200]}). "
            "Train on one device, or choose another optimizer."
        )
    if type(error).__name__ in _COMPILE_ERRORS:
        words = textwrap.shorten(str(error).partition("Set TORCHDYNAMO_VERBOSE")[0], 400)
        advice = "The traceback is in train.log. You can"
        if _NO_COMPILER.search(str(error)):
            advice = (
                "It needs gcc (g++ for a CPU) and Python's headers on the node that trains. "
                "Provide them, or"
            )
        return (
            f"torch.compile failed: {words.removesuffix('.')}. {advice} set trainer.compile=false "
            "(flex attention, which document masks use on a GPU, is compiled even then)."
        )
    return None


def _scripts() -> str:
    """Where `baton` is, if not on the PATH: `make train` leaves its environment inactive."""
    folder = Path(sys.executable).parent
    return (
        "" if shutil.which("baton") or not (folder / "baton").exists() else f"{as_typed(folder)}/"
    )
