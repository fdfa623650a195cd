import sys

from tests.support import run_process

PROGRAM = """
import atexit
from baton.launch.exits import run_and_exit

class Teardown:
    def __del__(self):
        print("torn down")

def command():
    global kept, unclosed
    kept, unclosed = Teardown(), open("notes", "w")
    unclosed.write("kept")
    atexit.register(print, "handler")
    return 143

run_and_exit(command)
"""


def test_handlers_run_and_files_are_flushed_but_python_is_not_torn_down(workdir):
    done = run_process(sys.executable, "-c", PROGRAM)
    assert (done.returncode, done.stdout) == (143, "handler\n")
    assert (workdir / "notes").read_text() == "kept"
