"""What the doctor's short runs show, read from the directories that they leave."""

import json
import statistics
from dataclasses import dataclass
from typing import Any

from baton.doctor import RESUME, Check
from baton.runs.attempts import FINISHED, Attempt
from baton.runs.checkpoints import MANIFEST
from baton.runs.directory import Run
from baton.runs.metrics import read_rows

STEPS = 10
STOP_STEP = 5
_WARM_UP_STEPS = 2  # these compile and fill the allocator, so they are not timed
_EXACT_COLUMNS = ("step", "train/loss", "val/loss", "lr", "grad_norm", "batch_digest")


@dataclass
class Outcome:
    """What one short run left behind. One that failed has no rows and no shards."""

    attempts: list[Attempt]
    rows: list[dict[str, str]]  # of metrics.csv
    shards: dict[str, Any]  # the checksums of the last checkpoint's weights and optimizer state
    failure: str | None

    @classmethod
    def of(cls, run: Run, output: str) -> "Outcome":
        """Read a run that has ended. `output` is what its processes printed."""
        attempts = run.history.read()
        if not attempts or attempts[-1].cause != FINISHED:
            return cls(attempts, [], {}, _describe_failure(attempts, output))
        files = json.loads((run.checkpoints / "latest" / MANIFEST).read_bytes())["files"]
        shards = {name: entry for name, entry in files.items() if name.endswith(".distcp")}
        return cls(attempts, read_rows(run.metrics), shards, None)

    @property
    def was_on_gpu(self) -> bool:
        return " x cpu" not in self.attempts[-1].hardware

    @property
    def rates(self) -> list[float]:
        """The tokens a second of each timed step."""
        return [float(row["tokens_per_s"]) for row in self.rows[_WARM_UP_STEPS:]]


def _describe_failure(attempts: list[Attempt], output: str) -> str:
    """Return the run's own message. If it could record none, quote what it printed."""
    if attempts and attempts[-1].message:
        return attempts[-1].message
    ending = f"by `{attempts[-1].cause}`" if attempts else "before its first step"
    lines = output.splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return " ".join([f"It ended {ending}.", *(errors[:1] or lines[-5:])]).strip()


def exact_resume(whole: Outcome, stopped: Outcome, on_slurm: bool) -> Check:
    """Compare the run that was stopped and resumed with the `whole` one that was not."""
    causes = [attempt.cause for attempt in stopped.attempts]
    problem = None
    if on_slurm and (causes == ["SIGUSR1"] or "scontrol requeue" in (stopped.failure or "")):
        problem = (
            "The job saved at the signal, but did not come back. It needs `scontrol requeue` on "
            "the compute nodes, and no `--no-requeue`: ask the administrators. Until then, submit "
            f"the same command again after each job. {stopped.failure}"
        )
    elif stopped.failure:
        problem = f"The stopped run failed. {stopped.failure}"
    elif "SIGUSR1" not in causes:
        problem = (
            "USR1 never reached the ranks, so a job would run into its time limit unsaved. Have "
            "any wrapper or container pass it on, or set trainer.max_time below the limit."
        )
    if problem:
        return Check(RESUME, False, problem)
    came_back = "requeued by SLURM" if on_slurm else "resumed"
    story = f"Stopped by USR1 at step {stopped.attempts[0].step} of {STEPS} and {came_back}"
    differing = [
        mine["step"]
        for mine, theirs in zip(stopped.rows, whole.rows, strict=True)
        if any(mine[name] != theirs[name] for name in _EXACT_COLUMNS)
    ]
    if not differing and stopped.shards == whole.shards:
        same = "weights, optimizer state and losses equal the unstopped run's, bit for bit"
        return Check(RESUME, True, f"{story}: {same}.")
    where = f"from step {differing[0]}" if differing else "in its last weights"
    attempts = whole.attempts + stopped.attempts
    places = dict.fromkeys(f"{attempt.host} ({attempt.hardware})" for attempt in attempts)
    return Check(
        RESUME,
        False,
        f"{story}, it differs from the unstopped run {where}. They ran on {' and '.join(places)}. "
        "Keep to one kind of node with hydra.launcher.constraint, and take whole nodes. If it "
        "still differs, try trainer.compile=false, and report it.",
    )


def speed(name: str, outcome: Outcome) -> Check:
    """Report a run's median speed. The check fails only if the run did."""
    if outcome.failure:
        return Check(name, False, f"The short run failed. {outcome.failure}")
    rows = outcome.rows[_WARM_UP_STEPS:]
    if not rows[0]["tokens"]:
        return Check(name, True, "Not measured: only your own module knows what its batches hold.")
    mfu = "no MFU (it needs a known GPU, at its default precision)"
    if rows[0]["mfu"]:
        mfu = f"MFU {statistics.median(float(row['mfu']) for row in rows):.1%}"
    rates = outcome.rates
    detail = (
        f"{statistics.median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f} in "
        f"{len(rates)} steps), {mfu}, {rows[-1]['memory_gb']} GB on rank 0: "
        f"{int(outcome.rows[0]['tokens']):,} tokens a step on {outcome.attempts[-1].hardware}."
    )
    return Check(name, True, detail)


def faster_attention(outcomes: dict[str, Outcome]) -> Check:
    """Name the faster `trainer.attention`. `outcomes` has a deterministic run for each value."""
    for name, outcome in outcomes.items():
        if outcome.failure:
            return Check("attention", False, f"With trainer.attention={name}: {outcome.failure}")
    medians = {name: statistics.median(outcome.rates) for name, outcome in outcomes.items()}
    slower, faster = sorted(medians, key=lambda name: medians[name])
    detail = (
        f"trainer.attention={faster} is the faster exact path, by "
        f"{medians[faster] / medians[slower] - 1:.1%}: {medians[faster]:,.0f} tokens/s, against "
        f"{medians[slower]:,.0f} with {slower}."
    )
    if min(outcomes[faster].rates) <= max(outcomes[slower].rates):
        detail += " Their steps' rates overlap, so that may be noise."
    return Check("attention", True, detail)
