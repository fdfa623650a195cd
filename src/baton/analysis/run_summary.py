"""One run of a sweep: how it was set up, where it got to, and what that cost."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from baton.branches import lineage
from baton.branches.lineage import Stage
from baton.cluster.slurm import client as slurm
from baton.config.schema import Config
from baton.errors import InputError
from baton.models import cost
from baton.runs.attempts import Attempt
from baton.runs.directory import Run
from baton.runs.metrics import MetricsReader, Unreadable
from baton.runs.stored_config import FILE, stored_config

DEFAULT_METRIC = "val/loss"


@dataclass(eq=False)
class RunSummary:
    run: Run
    history: list[Attempt]
    state: str
    logged: MetricsReader
    metric: str
    stages: list[Stage] = field(default_factory=list)  # the last is its own; none if not known
    remark: str = ""
    value: float | None = None  # the metric's last
    step: int | None = None  # at which that was logged
    tokens: int | None = None
    left_out: str = ""  # why it is not averaged
    validation: str = ""  # a letter for what it was validated on

    @property
    def seed(self) -> int | None:
        return self.stages[-1].config.seed if self.stages else None

    @property
    def device_hours(self) -> float:
        """All that its own attempts held, whether or not their steps were kept."""
        return sum((each.ended - each.started) * each.world_size for each in self.history) / 3600

    @property
    def parameters(self) -> int | None:
        if self.stages and (model := self.stages[-1].config.model).is_stock and model.vocab_size:
            return cost.parameters(model)
        return next((each.parameters for each in reversed(self.history) if each.parameters), None)

    @property
    def flops(self) -> float | None:
        return self.flops_for(self.tokens) if self.tokens else None

    def flops_for(self, tokens: float) -> float | None:
        """For its first `tokens`. A branch's ancestors may have had another context."""
        total, first_step = 0.0, 0
        for stage in self.stages:
            if not (rate := self._flops_per_token(stage.config)):
                return None
            data, last_step = stage.config.datamodule, stage.last_step or math.inf
            taken = min(tokens, (last_step - first_step) * data.batch_size * data.seq_len)
            total, tokens, first_step = total + rate * taken, tokens - taken, stage.last_step or 0
        return total or None

    def _flops_per_token(self, config: Config) -> int | None:
        data, model = config.datamodule, config.model
        has_context = not data.node or "seq_len" in data.node
        is_known = model.vocab_size and has_context if model.is_stock else self.parameters
        counted = replace(model, counted_parameters=self.parameters)
        return cost.flops_per_token(counted, data.seq_len) if is_known else None


def read_members(runs: list[Run], metric: str) -> list[RunSummary]:
    histories = {run: run.history.read() for run in runs}
    states = zip(runs, slurm.summaries(histories), strict=True)
    return [_read(run, histories[run], status, metric) for run, status in states]


def _read(run: Run, history: list[Attempt], status: dict[str, Any], metric: str) -> RunSummary:
    state, cause = status["state"], (status["cause"] or "").partition("\n")[0]
    logged = MetricsReader(run.metrics, state == "finished")
    if metric == DEFAULT_METRIC and metric not in logged.names and "val_loss" in logged.names:
        metric = "val_loss"  # as Lightning's examples spell it
    member = RunSummary(run, history, state, logged, metric)
    try:
        member.remark = _take_stages(member)
    except (InputError, OSError, ValueError, TypeError) as error:
        member.remark = str(error).partition("\n")[0].replace(f"{run.path}/", "")
    try:
        problem = _take_result(member)
    except (Unreadable, OSError) as error:
        problem = str(error)
    member.left_out = problem if state == "finished" else f"{state} ({cause})".removesuffix(" ()")
    return member


def _take_stages(member: RunSummary) -> str:
    """Returns a remark, if its config does not tell the whole story."""
    if not (config := stored_config(member.run)):
        return f"{FILE} is damaged" if (member.run.path / FILE).exists() else ""
    *earlier, own = lineage.stages_of(member.run, config)
    inherited = [stage for stage in earlier if not stage.reaches((config.branch.step or 0) + 1)]
    member.stages = [*inherited, own]
    return "; ".join(f"extended after step {s.last_step}" for s in earlier[len(inherited) :])


def _take_result(member: RunSummary) -> str:
    """Returns what keeps it from being a finished run's result, if anything does."""
    rows = member.logged.last_rows(member.metric, "tokens")
    if not rows:
        return "metrics.csv is missing or has no rows"
    if math.isfinite(tokens := rows[-1].get("tokens", math.nan)):
        member.tokens = int(tokens)
    for row in rows:
        if member.metric in row:
            member.value, member.step = row[member.metric], int(row["step"])
    if member.stages and member.history:
        end, every = member.history[-1].step, member.stages[-1].config.trainer.log_every_n_steps
        if rows[-1]["step"] + every <= end:
            return f"metrics.csv ends at step {rows[-1]['step']:.0f} of {end}"
    if member.value is None:
        return f"it logged no {member.metric}"
    return "" if math.isfinite(member.value) else "diverged"
