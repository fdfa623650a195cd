"""Which files are a run's code, what counts as a change, and which version `import` gives."""

import importlib
import sys
from pathlib import Path

import pytest

from baton.runs.code.files import Code, collect
from baton.runs.code.importer import Importer
from tests.provenance.project import edit

FILES = {
    "lab/__init__.py": "",
    "lab/net.py": """\
import math, os
from typing import TYPE_CHECKING
from pathlib import Path
from . import layers
if TYPE_CHECKING:
    import notebook
TABLE = (Path(__file__).parent / "tables" / "sizes.yaml").read_text()
class Net:
    def width(self):
        from lab.late import WIDTH
        return WIDTH * layers.FACTOR
if __name__ == "__main__":
    import notebook
""",
    "lab/layers.py": "FACTOR = 2\n",
    "lab/late.py": "WIDTH = 3\n",
    "lab/tables/sizes.yaml": "small: 1\n",
    "lab/watch.py": "import lab.net\nclass Watch: pass\n",
    "notebook.py": "print('never imported')\n",
}
WATCHER = """
import lightning
class Base(lightning.Callback):
    every = 1
class Show(Base, lightning.Callback):
    pass
"""


@pytest.fixture
def lab(project):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path.append(str(project))
    return lambda *more, **options: collect(["lab.net.Net", *more], ["lab.watch.Watch"], **options)


def test_the_code_is_what_the_classes_import(lab):
    code = lab()
    assert code.files.keys() == FILES.keys() - {"notebook.py"}
    assert code.counted == code.files.keys() - {"lab/watch.py"}
    assert "lab" not in sys.modules
    assert not collect(["torch.nn.Linear", "yaml.Loader", "baton.api.GPT", "os.system"]).files


@pytest.mark.parametrize(
    ("name", "old", "new", "counts"),
    [
        ("lab/layers.py", "2", "4", True),
        ("lab/late.py", "3", "3.0", True),
        ("lab/tables/sizes.yaml", "1", "2", True),
        ("lab/__init__.py", "", "import random; random.seed(1)", True),
        ("lab/layers.py", "= 2", "= = 2", True),
        ("lab/layers.py", "FACTOR = 2", '"""Words."""\nFACTOR   = (2)  # twice', False),
        ("lab/net.py", "import math, os", "import os\nimport math", False),
        ("lab/net.py", "\n", "\r\n", False),
        ("lab/layers.py", "FACTOR", "\ufeffFACTOR", False),
        ("lab/tables/sizes.yaml", "\n", "\r\n", False),
        ("lab/net.py", '"__main__":\n', '"__main__":\n    print(1)\n', False),
        ("lab/net.py", "class Net", f"{WATCHER}\nclass Net", False),
        ("lab/net.py", "class Net:", f"{WATCHER}\nclass Net:\n    callbacks = [Show]", True),
        ("lab/watch.py", "pass", "x = 1", False),
        ("notebook.py", "never", "not", False),
    ],
)
def test_what_counts_as_a_change(lab, name, old, new, counts):
    before = lab()
    edit(name, old, new)
    assert lab().changed_since(before) == [name] * counts
    assert (lab().digest != before.digest) == counts


def test_a_callback_that_changes_the_result_counts_with_its_base_class(lab):
    edit("lab/net.py", "class Net", f"{WATCHER}\nclass Net")
    before = lab("lab.net.Show")
    edit("lab/net.py", "every = 1", "every = 2")
    assert lab("lab.net.Show").changed_since(before) == ["lab/net.py"]


def test_stored_code_is_imported_apart_from_the_projects(lab, project):
    lab().write(project / "stored")
    edit("lab/late.py", "3", "50")
    edit("lab/tables/sizes.yaml", "1", "2")
    mine = importlib.import_module("lab.net")
    with Importer(Code.read(project / "stored"), is_lasting=True):
        stored = importlib.import_module("lab.net")
    assert sys.modules["lab.net"] is mine
    assert (mine.Net().width(), mine.TABLE) == (100, "small: 2\n")
    assert (stored.Net().width(), stored.TABLE) == (6, "small: 1\n")
    assert not list((project / "stored").rglob("*.pyc"))


def test_an_edit_during_a_run_does_not_reach_a_module_that_is_imported_late(lab):
    with Importer(lab()):
        net = importlib.import_module("lab.net")
        edit("lab/late.py", "3", "50")
        assert net.Net().width() == 6


def test_a_module_that_no_statement_shows_is_noticed_as_it_is_imported(lab, project):
    Path("vendor").mkdir()
    Path("vendor/tricks.py").write_text("TRICK = 1\n")
    Path("lab/plugin.py").write_text("PLUG = 1\n")
    lines = "import importlib, sys\nsys.path.append('vendor')\nimport tricks\n"
    edit("lab/layers.py", "FACTOR", f"{lines}importlib.import_module('lab.plug' + 'in')\nFACTOR")
    for _ in range(2):  # the second time, as for a sweep's next member, nothing is imported
        with Importer(lab()) as importer:
            importlib.import_module("lab.watch")
            seen = importer.code_so_far()
        assert seen.counted - lab().counted <= {"tricks.py", "lab/plugin.py"} <= seen.counted
        assert "lab/watch.py" not in seen.counted
    sys.path.remove("vendor")
    assert lab(like=seen).changed_since(seen) == []
    edit("vendor/tricks.py", "1", "2")
    assert lab(like=seen).changed_since(seen) == ["tricks.py"]


def test_stored_code_reaches_the_projects_other_files_and_its_output_is_no_change(lab, project):
    Path("assets").mkdir()
    Path("assets/scale.txt").write_text("7")
    Path("lab/conf.json").write_text("1")
    Path("lab/layers.py").write_text("""
from pathlib import Path
HERE = Path(__file__).parent
FACTOR = int((HERE.parent / "assets/scale.txt").read_text()) * int(open(HERE / "conf.json").read())
LOG = HERE / "imports.txt"
with open(LOG, "a") as file:
    file.write("once more")
""")
    lab().write(project / "stored")
    stored = Code.read(project / "stored")
    edit("lab/late.py", "3", "50")
    with Importer(stored):
        assert importlib.import_module("lab.net").Net().width() == 21
    edit("lab/conf.json", "1", "2")
    assert Path("lab/imports.txt").exists()
    assert lab().changed_since(stored) == ["lab/conf.json", "lab/late.py"]
