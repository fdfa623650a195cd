"""The shell lines that Baton puts around submitit's srun."""

import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import time_limit
from baton.cluster.slurm.requeue import Limits
from baton.cluster.submit.resources import Settings
from baton.config.schema import Config
from baton.runs.directory import Run

# Where the submitter has put the tokenizer and the tokens. They must outlive --export=NONE.
_CACHE_VARIABLES = ("BATON_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
AFTER_SRUN = ["baton_finish $?"]


def python_command(settings: Settings) -> str:
    """In a container it is the image's own. Pyxis and SLURM both name theirs `--container…`."""
    in_container = any(word.startswith("--container") for word in settings.get("srun_args", []))
    return settings.get("python") or ("python3" if in_container else shlex.quote(sys.executable))


def task_python(settings: Settings) -> str:
    """The tasks' command. It names what they cannot do without, whatever `srun_args` exports."""
    return (
        '/usr/bin/env ENVIRONMENT=BATCH PYTHONPATH="$PYTHONPATH" PYTHONSAFEPATH=1 '
        f'{time_limit.WATCHED}="$baton_watcher" {slurm.MIN_NODES}="${slurm.MIN_NODES}" '
        f"{slurm.SCRIPT_REQUEUES}=1 "
        # Through a shell, since env would take a path with `=` in it for one more variable.
        + shlex.join(["/bin/sh", "-c", 'exec "$0" "$@"', *shlex.split(python_command(settings))])
    )


def cache_variables() -> list[str]:
    known = [name for name in _CACHE_VARIABLES if name in os.environ]
    return [f"export {name}={shlex.quote(os.environ[name])}" for name in known]


def before_srun(configs: Sequence[Config], settings: Settings, code: Path) -> list[str]:
    """For an array of these runs, whose code is frozen in `code`."""
    frozen = f"PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}} PYTHONSAFEPATH=1"
    runs = [str(Run.of(config).path) for config in configs]
    limits = [time_limit.as_argument(Limits(**asdict(config.requeue))) for config in configs]
    own = '"${%s[${SLURM_ARRAY_TASK_ID:-0}]}"'
    return [
        *cache_variables(),
        f"export {slurm.MIN_NODES}={settings.get('min_nodes') or ''}",
        f"baton_runs=({shlex.join(runs)})",
        f"baton_limits=({shlex.join(limits)})",
        # `retry` has the last word on a requeue, and the TERM of one must not cut it short.
        "baton_finish() {",
        "    set +e; trap : TERM",
        f'    {frozen} {shlex.quote(sys.executable)} -m baton retry "$1" ' + own % "baton_runs",
        '    exit "$1"',
        "}",
        "trap 'baton_finish $?' TERM",
        # Before the user's lines, which may be what outlasts the limit, and out of their `wait`.
        "baton_watcher=",
        "if command -v scontrol >/dev/null; then",
        f"    {frozen} {shlex.join(time_limit.COMMAND)} {own % 'baton_runs'} "
        f"{own % 'baton_limits'} &",
        "    baton_watcher=$!; disown",
        "fi",
        *(settings["setup"] or []),
        f"export {frozen}",
        "set +e",  # a failed srun must reach the line that retries it
    ]
