import shlex
from pathlib import Path

import pytest

from baton.runs.directory import Run
from baton.runs.status import summarise
from baton.runs.status_table import show_attempts, show_runs

RUN = Run(Path(__file__).parents[1] / "fixtures/format_1/run")


@pytest.mark.parametrize("columns", ["40", "80"])
def test_paths_stay_whole_and_text_is_not_markup(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    text = "[/bold] [red]x :smile:"
    path = "/runs/[bold]betas=[0.9,0.95]," + "long " * 30 + "name"
    summary = summarise(RUN, {})
    busy = {"job_id": "12345678_10", "step": 150000, "max_steps": 200000, "seconds_left": 400000}
    busy |= {"disk_bytes": 267_400_000_000}
    show_runs([summary | busy | {"run_dir": path, "cause": text}, summary])
    header, shown, row, cause, _, other, *_ = capsys.readouterr().out.splitlines()
    assert (shown, cause) == (shlex.quote(path), f"  cause: {text}")
    assert row.split()[1:3] == ["12345678_10", "150000/200000"]
    assert row.endswith(" 267G")
    assert len(header) == len(row) == len(other) <= 80
    show_attempts([summary["history"][0] | {"cause": text}])
    assert capsys.readouterr().out.endswith(f"{text}\n")
