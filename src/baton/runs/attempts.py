"""The history of a run: one JSON file for each time that it was started."""

import io
import json
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from baton.storage.atomic import write_text

# An attempt's cause is one of these, or the name of the signal that stopped it.
FINISHED, MAX_TIME, OUTAGE, ERROR = "finished", "max_time", "outage", "error"
KILLED, LOST_RANK, WATCHDOG = "killed", "lost rank", "watchdog"
TIME_LIMIT, NO_MEETING, NODE_FAULT = "time limit", "no meeting", "node fault"
CRASHES = (KILLED, LOST_RANK, WATCHDOG, NO_MEETING, NODE_FAULT)
FAILURES = (ERROR, *CRASHES)
UNKNOWN = "unknown"  # its record is damaged
HEARTBEAT_SECONDS = 10  # how often a live attempt writes its record


class Failure(NamedTuple):
    """One rank's account of why it failed."""

    cause: str
    message: str
    step: int | None = None  # None before the run was opened
    node: str = ""  # where the error began
    traceback: str = ""
    is_bad_input: bool = False


@dataclass
class Attempt:
    number: int
    started: float
    # While it runs, or if it was killed: when it was last known to be alive.
    ended: float = field(default_factory=time.time)
    # Stands until the attempt records another cause, which a killed one never does.
    cause: str = KILLED
    message: str = ""
    preempted: bool = False  # or requeued or cancelled by hand: SLURM ended it
    got_sigterm: bool = False
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    job_id: str | None = None
    restart_count: int = 0
    nodes: str = ""  # as SLURM lists them
    crashed_on: str = ""  # the node on which its failure began, if that is known
    left_out: list[str] = field(default_factory=list)  # nodes that the job stays off from here on
    let_back: list[str] = field(default_factory=list)  # nodes that it may use again
    asked_for_requeue: bool = False
    gave_up: str = ""  # why the job was not requeued, though the cause called for it
    world_size: int = 1
    hardware: str = ""  # such as "2 x cpu (fsdp) | 32-true"
    parameters: int | None = None  # a config does not say how many a user's own network has
    first_weights: str = ""  # the checkpoint that `init_from` stood for, if it began with one
    start_step: int = 0
    step: int = 0
    step_ended: float = 0.0
    saved_step: int = 0
    furthest_before: int = 0
    max_steps: int | None = None
    train_loss: float | None = None
    val_loss: float | None = None
    seconds_starting: float = 0.0
    seconds_training: float = 0.0
    seconds_validating: float = 0.0
    seconds_saving: float = 0.0
    changes: list[str] = field(default_factory=list)  # since the last attempt, in code or callbacks
    limits: dict[str, Any] = field(default_factory=dict)  # on requeues, for `baton retry`

    @property
    def was_ended_by_slurm(self) -> bool:
        """One that was killed after a TERM was being preempted, and had no time to record that."""
        return (self.preempted or self.got_sigterm) and self.cause != TIME_LIMIT

    @property
    def steps_done(self) -> int:
        return self.step - self.start_step

    @property
    def steps_redone(self) -> int:
        return max(0, min(self.step, self.furthest_before) - self.start_step)


class History:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "attempts"
        self._writing = threading.Lock()

    def read(self) -> list[Attempt]:
        records, failures = self._files()
        amended = {path.stem for path in self.folder.glob("*.amended")}
        attempts: list[Attempt] = []
        for number, path in sorted(records.items()):
            try:
                attempt = Attempt(**_load(path) | {"number": number})
            except (OSError, ValueError, TypeError):  # which must not keep the run from resuming
                attempt = _in_place_of(path, number, attempts[-1] if attempts else Attempt(0, 0))
            if failure := next(_readable(failures.get(number, [])), None):
                attempt.cause, attempt.message = failure.cause, failure.message
            if str(number) in amended and attempt.cause != FINISHED:
                with suppress(TypeError):
                    attempt = replace(attempt, **self._amendments(number))
            attempts.append(attempt)
        return attempts

    def _files(self) -> tuple[dict[int, str], dict[int, list[str]]]:
        """The records and the ranks' failures, by attempt. Any other file is passed over."""
        records: dict[int, str] = {}
        failures: dict[int, list[str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for entry in sorted(os.scandir(self.folder), key=lambda entry: entry.name):
                if named := re.fullmatch(r"([1-9][0-9]*)\.(json|rank[0-9]+\.failure)", entry.name):
                    if named[2] == "json":
                        records[int(named[1])] = entry.path
                    else:
                        failures.setdefault(int(named[1]), []).append(entry.path)
        return records, failures

    def next_number(self) -> int:
        return max(self._files()[0], default=0) + 1

    def write(self, attempt: Attempt) -> None:
        with self._writing:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(
                self.folder / f"{attempt.number}.json", json.dumps(asdict(attempt), indent=1)
            )

    def write_failure(self, number: int, rank: int, failure: Failure) -> None:
        """Any rank may say why it fails. That outranks rank 0, which sees only a lost peer."""
        write_text(self.folder / f"{number}.rank{rank}.failure", json.dumps(failure))

    def amend(self, attempt: Attempt, **fields: Any) -> None:
        """Add what SLURM says of an attempt. It has a file apart, since rank 0 may still write."""
        vars(attempt).update(fields)
        if fields:
            known = self._amendments(attempt.number)
            with suppress(OSError):  # a full disk must not keep a job from coming back
                write_text(self.folder / f"{attempt.number}.amended", json.dumps(known | fields))

    def _amendments(self, number: int) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.folder / f"{number}.amended").read_bytes()))
        return {}

    def failures(self, number: int) -> list[Failure]:
        return list(_readable(self._files()[1].get(number, [])))

    def furthest_step(self, before: int, logged_step: int) -> int:
        """How far the earlier attempts got. A killed one's record lags behind its metrics."""
        earlier = [attempt for attempt in self.read() if attempt.number < before]
        if earlier and earlier[-1].cause in CRASHES and logged_step > earlier[-1].step:
            earlier[-1].step = logged_step
            self.write(earlier[-1])
        return max((attempt.step for attempt in earlier), default=0)

    def settle_as_finished(self, step: int, val_loss: float | None) -> None:
        """Mend the record of an attempt that was killed just after its last save."""
        for last in self.read()[-1:]:
            if last.cause != FINISHED:
                last.cause, last.step, last.saved_step = FINISHED, step, step
                last.val_loss = val_loss
                self.write(last)


def _load(path: str) -> Any:
    with io.FileIO(path) as file:
        return json.loads(file.read())


def _readable(paths: list[str]) -> Iterator[Failure]:
    for path in paths:
        with suppress(OSError, ValueError, TypeError):
            yield Failure(*_load(path))


def _in_place_of(path: str, number: int, before: Attempt) -> Attempt:
    """For a damaged record: an attempt of no length, which leaves the run as it was."""
    written = before.ended
    with suppress(OSError):
        written = Path(path).stat().st_mtime
    attempt = Attempt(number, written, written, UNKNOWN, f"attempts/{number}.json is damaged")
    attempt.start_step = attempt.step = attempt.saved_step = before.saved_step
    attempt.job_id, attempt.max_steps = before.job_id, before.max_steps
    return attempt


def nodes_left_out(attempts: list[Attempt]) -> list[str]:
    """The nodes that Baton is keeping one job off, from that job's attempts."""
    nodes: list[str] = []
    for attempt in attempts:
        nodes = [node for node in nodes + attempt.left_out if node not in attempt.let_back]
    return nodes


def goodput(attempts: list[Attempt], running: bool) -> float | None:
    """The share of the attempts' time that went into steps which were kept."""
    allocated = sum(attempt.ended - attempt.started for attempt in attempts)
    if not allocated > 0:
        return None
    useful = 0.0
    kept_through = attempts[-1].step if running else attempts[-1].saved_step
    for attempt in reversed(attempts):
        if attempt.steps_done > 0:
            kept = max(0, min(attempt.step, kept_through) - attempt.start_step)
            useful += attempt.seconds_training * kept / attempt.steps_done
        kept_through = min(kept_through, attempt.start_step)
    return useful / allocated
