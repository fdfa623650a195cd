"""Release 1 gave its TensorBoard files no suffix, so they are known by who wrote them."""

from pathlib import Path

from baton.runs.attempts import Attempt


def written_by_release_1(folder: Path, history: list[Attempt]) -> set[str]:
    """Return the names of its event files in `folder`. Each has its writer's host and process."""
    # An attempt of release 1 recorded no limits.
    writers = {f".{attempt.host}.{attempt.pid}" for attempt in history if not attempt.limits}
    names = (path.name for path in folder.glob("events.out.tfevents.*"))
    return {name for name in names if name.rpartition(".")[0].endswith(tuple(writers))}
