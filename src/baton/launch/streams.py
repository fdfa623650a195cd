"""Standard streams that are closed, full or ASCII. None of that may alter what a run does."""

import io
import os
import sys
from typing import Any


class _Output(io.FileIO):
    """Drops what it cannot write. If `strict`, it first raises the error, once."""

    strict = False
    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.strict and not self.failure:
                self.failure = error
                raise
            return len(data)


_outputs: dict[str, _Output] = {}


def restart_if_ascii() -> None:
    """In UTF-8 mode, as Python does for the C locale unless it is told not to.

    A path or a prompt then means what it does on other machines.
    """
    if sys.getfilesystemencoding() == "ascii":
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def guard() -> None:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if (old := getattr(sys, name)) is None:
            # Or the next file to be opened would take its number, and a library's output.
            os.dup2(spare := os.open(os.devnull, os.O_RDONLY), number)
            os.set_inheritable(number, True)
            if spare != number:
                os.close(spare)
        if number:
            _outputs[name] = raw = _Output(number, "w", closefd=False)
            raw.name, raw.strict = f"<{name}>", name == "stdout"
            by_line = old is None or old.line_buffering or old.write_through
            stream = io.TextIOWrapper(
                io.BufferedWriter(raw), old and old.encoding, "backslashreplace", None, by_line
            )
            setattr(sys, name, stream)
        elif old is None:
            sys.stdin = io.StringIO()


def forgive_stdout() -> None:
    """For work whose outcome is a run, and not what it prints."""
    if "stdout" in _outputs:
        _outputs["stdout"].strict = False


def stdout_failure() -> OSError | None:
    return _outputs["stdout"].failure if _outputs else None
