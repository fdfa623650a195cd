"""A run's small files, zeroed, cut short, emptied or joined by strays."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from baton.config.parse import read_config, to_yaml
from baton.errors import InputError
from baton.runs.attempts import Attempt
from baton.runs.directory import Run
from baton.runs.metrics import MetricsFile, read_rows
from baton.runs.stored_config import stored_config
from tests.support import assert_same_run, fault, rewound, rows

RUN = Path("run")
DAMAGE = {
    "zeroed": lambda data: bytes(len(data)),
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
}


def status(baton):
    assert baton("status", RUN).code == 0
    return json.loads(baton("status", RUN, "--json").out)[0]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_whose_small_files_are_all_damaged_resumes(baton, reference, workdir, damage):
    rewound(reference(), RUN, 12)
    for name in ("job_id", ".job_folder", "attempts/1.rank0.failure"):
        (RUN / name).write_text('["error", "why"]')
    for name in ("attempts/1 (copy).json", "attempts/1.rank0 (copy).failure", "config (copy).yaml"):
        shutil.copy(RUN / "attempts/1.json", RUN / name)
    for path in (*RUN.iterdir(), *(RUN / "attempts").glob("1.*")):
        if path.is_file() and path.name != "metrics.csv":
            path.write_bytes(DAMAGE[damage](path.read_bytes()))
    curves = (RUN / "metrics.csv").read_bytes()
    header = curves.index(b"\n") + 1
    (RUN / "metrics.csv").write_bytes(curves if damage == "halved" else curves + bytes(header))

    before = status(baton)
    assert (before["step"], before["cause"]) == (12, "attempts/1.json is damaged")
    result = baton("resume", RUN)
    assert result.code == 0 and "config.yaml was damaged" in result.err
    assert_same_run(RUN, reference())
    assert read_config(RUN / "config.yaml").trainer.max_steps == 16
    assert [attempt["cause"] for attempt in status(baton)["history"]] == ["unknown", "finished"]


def test_a_zeroed_header_costs_no_row(baton, reference, workdir):
    rewound(reference(), RUN, 12)
    curves = (RUN / "metrics.csv").read_bytes()
    (RUN / "metrics.csv").write_bytes(zeroed := bytes(40) + curves[40:])
    assert "metrics.csv is damaged" in baton("resume", RUN).err
    assert_same_run(RUN, reference())
    assert [path.read_bytes() for path in RUN.glob("metrics.csv.damaged_*")] == [zeroed]


def test_zeros_anywhere_cost_only_their_own_rows_and_make_none_up(tmp_path):
    path = tmp_path / "metrics.csv"
    file = MetricsFile(path, ["loss"])
    for step in range(7, 13):
        file.append({"step": step, "epoch": 0, "loss": step / 8, f"mine_{step % 2}": step})
    text, whole = path.read_bytes(), rows(tmp_path)
    for start in range(len(text) - 14):
        path.write_bytes(damaged := text[:start] + bytes(14) + text[start + 14 :])
        MetricsFile(path, ["loss"]).rewind(99)
        untouched = [line for line in damaged.splitlines()[1:] if b"\0" not in line]
        assert set(untouched) <= set(path.read_bytes().splitlines())
        assert all(row in whole for row in rows(tmp_path)), damaged


@pytest.mark.parametrize(
    "text", [b"\0\0\0\0epoch,loss\n1,0,2.5\n", b"step;loss\n1;2,5\n", "step\n1\n".encode("utf-16")]
)
def test_curves_that_cannot_be_read_are_kept_beside_the_new_ones(tmp_path, text):
    (tmp_path / "metrics.csv").write_bytes(text)
    with pytest.raises(InputError, match="UTF-8, with commas"):
        read_rows(tmp_path / "metrics.csv")
    file = MetricsFile(tmp_path / "metrics.csv")
    file.rewind(1)
    file.append({"step": 2, "epoch": 0})
    assert rows(tmp_path) == [{"step": "2", "epoch": "0"}]
    assert [path.read_bytes() for path in tmp_path.glob("metrics.csv.damaged_*")] == [text]


def test_a_bom_and_crlf_cost_no_row(tmp_path):
    (tmp_path / "metrics.csv").write_bytes("\ufeffstep,epoch\r\n1,0\r\n2,0\r\n".encode())
    assert MetricsFile(tmp_path / "metrics.csv").rewind(1) == 2
    assert rows(tmp_path) == [{"step": "1", "epoch": "0"}]


def test_a_config_cut_anywhere_is_not_taken_for_a_whole_one(trained_run, workdir):
    shutil.copytree(trained_run, RUN, symlinks=True)
    text = (RUN / "config.yaml").read_text()
    for end in (*range(0, len(text), 97), *range(len(text) - 70, len(text))):
        (RUN / "config.yaml").write_text(text[:end])
        assert to_yaml(stored_config(Run(RUN))) == text


def test_an_empty_config_before_any_checkpoint_has_a_remedy(baton, base, workdir):
    argv = [*base, "run_dir=run", "trainer.max_steps=3", fault("backward@2@raise")]
    assert baton(*argv).code == 1
    (RUN / "config.yaml").write_text("")
    assert "Run the command that began the run" in baton("resume", RUN).err
    assert baton(*argv).code == 0


@pytest.mark.parametrize("full_at", ["storage.lock.hold", "runs.attempts.write_text"])
def test_status_gives_a_full_disk_as_the_cause_of_a_failed_restart(
    baton, trained_run, workdir, monkeypatch, full_at
):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    rewound(trained_run, RUN, 10)
    Run(RUN).history.write(Attempt(1, 0, cause="SIGTERM"))
    with monkeypatch.context() as disk:
        disk.setattr(f"baton.{full_at}", full)
        assert baton("resume", RUN).code != 0
    assert status(baton)["state"] == "failed" and "No space left" in status(baton)["cause"]
    assert baton("resume", RUN, fault("backward@11@raise")).code == 1
    assert "No space left" not in status(baton)["cause"]
