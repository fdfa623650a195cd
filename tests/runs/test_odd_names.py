"""A name with markup, an escape or a newline stays text wherever Baton shows it."""

import logging
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from baton.runs import log as run_log
from baton.runs import log_dirs
from baton.runs.attempts import Attempt, History
from baton.runs.directory import as_typed

NAME = "a|b <img src=x> *c* _d_ [e](f) `g` it's\x1b[31m\nh"
SHOWN = NAME.replace("\x1b", r"\x1b").replace("\n", r"\n")


@pytest.mark.parametrize("name", [NAME, "back\\slash\t\udcff\u202e1"])
def test_a_shell_reads_the_printed_path_as_the_real_one(name):
    typed = as_typed(Path(name))
    echoed = subprocess.run(["bash", "-c", f"printf %s {typed}"], capture_output=True).stdout
    assert typed.isprintable() and echoed == bytes(Path(name))


def test_status_and_compare(baton, workdir):
    failed = Attempt(1, 0, cause="error", message=f"Cannot read {NAME}.\n  Advice", crashed_on=NAME)
    History(Path(NAME)).write(failed)
    log_dirs.remember(NAME)
    status, table = baton("status").out, baton("compare").out
    assert (
        f"cause: Cannot read {SHOWN}.\n" in status
        and f"error on {SHOWN}" in baton("status", NAME).out
    )
    for text in (status, table):
        assert "<img" in text and "\x1b" not in text and "\nh" not in text


def test_the_log(workdir, capsys):
    Path(NAME).touch()
    run_log.to_console()
    with run_log.to_file(Path("train.log"), rank=0):
        logging.getLogger("baton.test").info("Read %s and %s.", NAME, Path(NAME))
        logging.getLogger("baton.test").error("%s", OSError(f"Cannot read {NAME}"))
    text = Path("train.log").read_text()
    for shown in (text, capsys.readouterr().err):
        assert f"Read {SHOWN} and {SHOWN}.\n" in shown and "\x1b" not in shown
    assert len([line for line in text.splitlines() if not line.startswith(" ")]) == 2


def test_the_model_card(baton, trained_run, workdir):
    assert baton("export", trained_run, "first").code == 0
    shutil.move("first", NAME)
    assert baton("export", NAME, f"new {NAME}").code == 0
    card = Path(f"new {NAME}/README.md").read_text()
    tokens = MarkdownIt().enable("table").parse(card)
    lines = [token.children for token in tokens if token.type == "inline"]
    plain = [parts[0].content for parts in lines if [part.type for part in parts] == ["text"]]
    assert f"new {SHOWN}" in plain and plain[plain.index("Copy of") + 1] == SHOWN
