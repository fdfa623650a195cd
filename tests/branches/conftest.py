import shutil
from pathlib import Path

import pytest


@pytest.fixture
def parent(reference, workdir):
    """`parent(*overrides)` copies that run of `base` to `parent`. It keeps steps 8, 12 and 16."""

    def copy(*overrides):
        return Path(shutil.copytree(reference(*overrides), workdir / "parent", symlinks=True))

    return copy


@pytest.fixture
def branch(baton, workdir):
    """`branch(run, step, *overrides)` runs the command, and returns the run that it made."""

    def made(run, step, *overrides, to="branch"):
        result = baton("branch", run, f"branch.step={step}", *overrides, f"run_dir={to}")
        assert result.code == 0, result.err
        made.said = result.err
        return workdir / to

    return made
