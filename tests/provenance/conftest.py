import os
import sys
from pathlib import Path

import pytest

from tests.provenance.project import NET
from tests.support import write_corpus


@pytest.fixture
def project(workdir, monkeypatch):
    """A working directory with a class of the user's and a corpus. Its modules are forgotten."""
    monkeypatch.setattr(sys, "path", [path for path in sys.path if "/pytest-of-" not in path])
    monkeypatch.setenv("XDG_STATE_HOME", str(workdir / ".state"))
    variables = os.environ.copy()
    Path("net.py").write_text(NET)
    write_corpus(workdir)
    yield workdir
    for name, module in list(sys.modules.items()):
        places = vars(module).get("__spec__") and repr(module.__spec__)
        if places and str(workdir) in places:
            del sys.modules[name]
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
