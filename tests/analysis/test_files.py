"""What is read, what is printed, and what is refused."""

import csv
import math
import sys
from pathlib import Path

import pytest

from tests.analysis.sweeps import make
from tests.support import run_process


def spreadsheet(text):
    return "\ufeff" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")


def rows_reversed(text):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(rows[::-1])


def everything(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(
    ("edit", "outcome"),
    [
        (spreadsheet, "with commas between the columns"),
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), 2.25),
        (rows_reversed, 2.25),
        (str.rstrip, 2.25),
        (lambda text: text.replace("\n", "\r"), 2.25),
        (lambda text: text.replace(",", ", "), 2.25),
        (lambda text: text.replace("\n2000,", "\n2000.0,"), 2.25),
        (lambda text: text.replace(",2.25", ',"2.25"') + ",,,\n\n", 2.25),
        (lambda text: text.replace("\n1999,", "\n\0\0\0"), 2.25),
        (lambda text: text[:-8], "ends at step 1999 of 2000"),
        (lambda text: text.replace(",2.25", ",#REF!"), "'#REF!' under val/loss"),
        (lambda text: "\0" * 9 + text[9:], "no `step` column"),
        (lambda text: "", "has no rows"),
    ],
)
def test_an_edited_file_gives_its_value_or_a_remark_and_stays_as_it_is(compare, edit, outcome):
    make("good", 9, {"optimizer.lr": 1})
    file = make("edited", 2.25, steps=2000) / "metrics.csv"
    file.write_text(edit(file.read_text()), encoding="utf-8")
    before = everything("logs")
    means = {group["mean"]: group["details"][0]["left_out"] for group in compare()}
    assert means == {outcome: None, 9: None} or outcome in means[None]
    assert everything("logs") == before


def test_a_half_written_number_is_not_a_result(compare):
    file = make("stopped", 2.25, cause="SIGTERM") / "metrics.csv"
    file.write_text(file.read_text()[:-2])
    assert compare()[0]["details"][0]["value"] == 3.25


def test_a_value_far_from_the_end_is_found(compare):
    file = make("run", 1, steps=20_000, columns={"rare": ""}) / "metrics.csv"
    file.write_text(file.read_text().replace(",\n", ",7\n", 2))
    (details,) = compare("--metric", "rare")[0]["details"]
    assert (details["value"], details["step"]) == (7, 2)


def test_infinities_leave_the_json_valid(compare):
    make("a", math.inf, {"model.rope_theta": math.inf})
    make("b", 1)
    assert compare()[1]["changes"] == {"model.rope_theta": "Infinity"}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+A1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_no_text_in_the_csv_is_a_formula(baton, workdir, monkeypatch, text):
    make("=run", 1, {"datamodule.separator": text}, columns={"=m": -2}, cause="SIGTERM")
    make("b", 1, columns={"=m": -1.5})
    monkeypatch.chdir("logs")
    table = baton("compare", ".", "--csv", "--metric", "=m").out.splitlines()
    done, stopped = csv.DictReader(table, quoting=csv.QUOTE_NONNUMERIC)
    assert done["mean"] == -1.5 and text.strip() in stopped["datamodule.separator"]
    cells = [cell for cell in stopped.values() if isinstance(cell, str)]
    assert not [cell for cell in cells if cell.lstrip(" ").startswith(tuple("=+-@\t\r"))]


def test_the_table_fits_its_terminal_and_obeys_no_escape(baton, workdir, monkeypatch):
    make("a", 1)
    make("b", 2, {"optimizer.weight_decay": 0, "datamodule.separator": "\x1b[2J\n"})
    for width, shown in ((120, "optimizer.weight_decay "), (80, " weight_decay "), (60, "=0.0")):
        monkeypatch.setenv("COLUMNS", str(width))
        table = baton("compare").out
        assert shown in table and r"\x1b[2J\n" in table and "\x1b" not in table
        assert max(map(len, table.splitlines())) <= width
        assert " 2.0000 - 1/1 2.66k 400 6.5e06 0.500 B " in " ".join(table.split())


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (
            "--metric val/los",
            "Did you mean val/loss? --metric takes empty, step, tokens, tokens_per_s",
        ),
        ("nowhere", "nowhere is not a directory"),
        ("logs/a/attempts", "No runs under logs/a/attempts"),
        ("--json --csv", "not both"),
        ("--plot a.txt", "must end in .png or .pdf"),
        ("--plot no/a.png", "there is no folder no"),
        ("--plot logs/folder.png", "Cannot write"),
        ("--plot a.png --metric empty", "nothing to plot"),
    ],
)
def test_bad_input_gets_one_message(baton, workdir, argv, named):
    make("a", 1, columns={"empty": ""})
    Path("logs/folder.png").mkdir()
    result = baton("compare", *argv.split())
    assert (result.code, result.out) == (2, "") and named in result.err


def test_the_table_imports_nothing_heavy(workdir):
    make("a", 1)
    done = run_process(sys.executable, "-X", "importtime", "-m", "baton", "compare")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "1.0000" in done.stdout and "typer" in imported
    assert not imported & {"torch", "matplotlib", "numpy", "lightning"}
