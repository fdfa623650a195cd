import io
import os
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from baton import cli
from baton.commands.dispatch import dispatch
from baton.commands.exits import exit_code

# Bit-for-bit comparisons need one thread count, in this process and in those that it starts.
os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("tests.support")


@dataclass
class Result:
    code: int
    out: str
    err: str


def call_baton(*argv):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = exit_code(lambda: dispatch([str(word) for word in argv], cli.__doc__))
    return Result(code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BATON_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def baton():
    """The command line, called in this process."""
    return call_baton


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, private_cache):
    """A finished `experiment=debug` run, which tests must not change."""
    with chdir(folder := tmp_path_factory.mktemp("trained")):
        result = call_baton("experiment=debug")
    assert result.code == 0, result.err
    return folder / "logs" / "debug" / "default"
