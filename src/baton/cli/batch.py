"""Show the text that a step trained on, with each sequence's source and files.

    baton batch logs/quickstart/default --step 120
    baton batch logs/quickstart/default --step 120 --json
    baton batch logs/mine/default --step 120 datamodule.path=texts/    # if the data has moved

The batch is rebuilt from the data, and checked against batch_digest in metrics.csv.
No model is built and nothing in RUN is changed, so the run may be training.
"""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from baton.branches.data_replay import reading_before
from baton.cli.flags import require_positive
from baton.config.parse import absolute, data_paths
from baton.config.schema import Config
from baton.data import notes
from baton.data.chat import packing as chat_packing
from baton.data.inspect.transcript import escaped, read_batch
from baton.data.sampling import mixture
from baton.errors import BatonError, InputError
from baton.runs import metrics
from baton.runs.checkpoints import MANIFEST, saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import config_of_run

log = logging.getLogger(__name__)


@dataclass
class Flags:
    run: Annotated[str, Argument(metavar="RUN", help="a run directory")]
    step: Annotated[int, Option(metavar="N", help="as in metrics.csv, from 1")]
    paths: Annotated[
        list[str] | None, Argument(metavar="KEY=PATH", help="where the data is now")
    ] = None
    json: Annotated[bool, Option("--json", help="print a JSON object")] = False


def run(args: Flags) -> None:
    require_positive(args, "step")
    run, step = Run(Path(absolute(args.run))), args.step
    if (run.path / MANIFEST).exists():
        raise InputError(f"{run} is a checkpoint. Give its run's directory.")
    _refuse_past_end(run, stored := config_of_run(run), step)
    _move_data(stored, args.paths or [])
    # Their totals would be of what is read here, and not of the run.
    chat_packing.log.disabled = notes.log.disabled = True
    try:
        reading = reading_before(run, step, stored)
        config, tokenizer = reading.config, reading.tokenizer
        data = config.datamodule
        tokens, rows = read_batch(data, config.seed, tokenizer, reading.pin, reading.position)
    except InputError as error:
        for key, path in data_paths(stored).items():
            if path and path in str(error) and "No files matched" in str(error):
                raise InputError(f"{error} If the data has moved, add {key}=PATH.") from None
        raise
    finally:
        chat_packing.log.disabled = notes.log.disabled = False
    is_checked = _check(run, step, digest := mixture.digest(data, tokens))
    if args.json:
        head = {"step": step, "digest": digest, "digest_checked": is_checked}
        print(json.dumps(head | {"sequences": [row.to_json(tokenizer) for row in rows]}))
        return
    verdict = "as in metrics.csv" if is_checked else "unchecked"
    print(f"step {step}: {len(rows)} x {data.seq_len} tokens, digest {digest} ({verdict})")
    for number, row in enumerate(rows):
        print(f"\n== sequence {number}, source {escaped(row.source)}")
        print(*row.lines(tokenizer), sep="\n")


def _move_data(config: Config, words: list[str]) -> None:
    """The run knows its files by their content, so it checks those at the new place."""
    keys = [key for key, path in data_paths(config).items() if path]
    for word in words:
        key, _, path = word.partition("=")
        if not (key in keys and path):
            allowed = f"Only these can be set: {', '.join(keys)}." if keys else "It takes no path."
            raise InputError(f"{word} does not say where this run's data is. {allowed}")
        prefix, _, name = key.rpartition(".")
        setattr(config.datamodule.corpora()[prefix], name, absolute(path))


def _refuse_past_end(run: Run, config: Config, step: int) -> None:
    """A mistyped step would otherwise walk through the data for hours."""
    limits, saved = config.trainer, saved_steps(run.checkpoints)
    last = limits.max_steps
    with suppress(OSError, ValueError, TypeError):  # none is saved, or it is damaged
        if saved[max(saved)].progress().at_end(limits.max_steps, limits.max_epochs):
            last = max(saved)
    if last is not None and 0 <= last < step:
        raise InputError(f"--step {step} is past the end of {run}, whose last step is {last}.")


def _check(run: Run, step: int, digest: str) -> bool:
    """Whether the run has logged a digest for the step. It raises if that is another."""
    digests = {int(row["step"]): row.get("batch_digest") for row in metrics.read_rows(run.metrics)}
    if not (logged := digests.get(step)):
        why = "has no digest for" if step <= max(digests, default=0) else "has not reached"
        log.warning("The digest is unchecked: metrics.csv %s step %d.", why, step)
    elif logged != digest:
        raise BatonError(
            f"The batch rebuilt for step {step} is not the one that {run} trained on: its digest "
            f"is {digest}, and metrics.csv has {escaped(logged)}. Most likely config.yaml or "
            "metrics.csv was edited, the data changed before a checkpoint recorded it, or the run "
            "used another version of Baton or `tokenizers`."
        )
    return bool(logged)
