"""What release 2 knew of a run's code and starting weights, of which it kept no copy.

`versions.json` has a checksum of each file, and the first attempt the path of the checkpoint.
"""

import json
from contextlib import suppress
from pathlib import Path

import xxhash

from baton.errors import InputError
from baton.runs.checkpoints import Check, find_checkpoint
from baton.runs.code.files import Code
from baton.runs.directory import Run


def checksums(run_dir: Path) -> dict[str, str]:
    """Return the checksums by file. They cover callbacks too, and change with a comment."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((run_dir / "versions.json").read_bytes())["sources"])
    return {}


def edited_files(run_dir: Path, code: Code) -> list[str]:
    """Return the counted files of `code` that are known to differ from those that the run had."""
    known = checksums(run_dir)
    return [
        name
        for name in sorted(code.counted & known.keys())
        if known[name] != xxhash.xxh3_64_hexdigest(code.files[name].content)
    ]


def label(run_dir: Path, targets: list[str], known: list[Code]) -> str | None:
    """Name the run's code for a comparison: by the digest of an equal one in `known`, if any."""
    tops = {target.partition(".")[0] for target in targets}
    own = {
        name: checksum
        for name, checksum in sorted(checksums(run_dir).items())
        if name.partition("/")[0].removesuffix(".py") in tops
    }
    if not own:
        return None
    for code in known:
        if set(code.targets) == set(targets) and not edited_files(run_dir, code):
            return code.digest
    return xxhash.xxh32_hexdigest(json.dumps(own).encode())


def first_weights(run: Run) -> str:
    """Return the checkpoint that `init_from` led to when the run began, if that was recorded."""
    paths = [attempt.first_weights for attempt in run.history.read() if attempt.first_weights]
    return paths[-1] if paths else ""


def has_another_base(run: Run, init_from: str | None) -> bool:
    """Return whether `init_from` is known to lead to another step than when the run began."""
    first = first_weights(run)
    with suppress(InputError):
        now = first and init_from and find_checkpoint(Path(init_from), Check.SIZES)
        return bool(now and now.path.name != Path(first).name)
    return False
