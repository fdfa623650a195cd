"""The report, rehearsed on the pretend device."""

import re
import subprocess
import sys

import pytest

from benchmarks import gpu_report
from benchmarks.gpu import Process, Speed
from tests.gpu.machine import pretend_gpus
from tests.support import ROOT, environment


@pytest.mark.gpu
def test_a_rehearsal_fills_the_page(tmp_path):
    pretend_gpus()
    page = tmp_path / "report.md"
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--rehearse", "--out", page]
    command += ["--minutes", "20"]  # other tests share the cores
    env = environment(TORCHINDUCTOR_CACHE_DIR=None)
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    text = page.read_text()
    assert "no figure here is a measurement" in text and "Not measured" not in text
    assert len(re.findall(r"exact resume, \w+ \| ok \| .* bit for bit", text)) == 2
    assert len(re.findall(r"^\| (124m|1b)\S* \| 1 x 32 \| [\d,]+ \(.*% \(", text, re.M)) == 8
    assert text.count("the faster exact path is") == 2


class Scripted(gpu_report.Contender):
    """A real process that does what its name says, in the place of a run."""

    def __init__(self, name, folder, overrides):
        self.name, self.marker = name, folder / "compiled"
        script = {"fails": "echo no kernel >&2; exit 3", "hangs": "sleep 99"}
        Process.__init__(self, folder, ["sh", "-c", script.get(name, f"touch {self.marker}")])

    def take_turn(self, deadline):
        self.page_so_far.append((self.marker.parents[1] / "page.md").read_text())
        return Speed(self.name, "1 x 1", [5.0], [], None, 1.0)


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "Contender", Scripted)
    monkeypatch.setattr(Scripted, "page_so_far", [], raising=False)
    parts = ["fails", "hangs", "first", "second"]
    page = gpu_report.Page(tmp_path / "page.md", "", [*parts, "late"])
    measuring = gpu_report.Measuring(page, tmp_path, [], seconds=1.5)
    measuring.heat(parts)
    page.began -= 1.5
    measuring.heat(["late"])
    assert list(page.speeds) == ["first", "second"]
    assert "| first |" in Scripted.page_so_far[1] and "yet: second, late" in Scripted.page_so_far[1]
    text = page.path.read_text()
    assert "exited with 3.\n    no kernel" in text and "ran out of time" in text
    assert "## Failed: late\n\n    There was no time left" in text
