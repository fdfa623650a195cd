"""The checks of `baton doctor`. They run as callbacks inside a few short, ordinary runs."""

from dataclasses import dataclass

# The names of the checks that several modules report.
GPUS = "torch and GPUs"
RANKS = "ranks"
RESUME = "exact resume"


@dataclass
class Check:
    """One line of the report. The fields are the keys of `baton doctor --json`."""

    check: str
    ok: bool
    detail: str  # what was found, and after a failure what to do
