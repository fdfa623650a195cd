import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from baton.cli import COMMANDS
from tests import config_page
from tests.hub_stand_in import HubStandIn, wikitext_files
from tests.support import ROOT, column, fault

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_page_matches_the_schema():
    assert config_page.PAGE.read_text(encoding="utf-8") == config_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_architecture_page_names_files_that_exist():
    paths = [
        str(path) for top in ("src", "tests", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()):
        assert name == "run.py" or any(path.endswith(f"/{name}") for path in paths), name


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "retry"])
def test_each_help_shows_an_example(baton, command):
    result = baton(command, "--help")
    assert result.code == 0 and re.search(rf"^ *baton {command} \S", result.out, re.MULTILINE)


@pytest.mark.slow
def test_the_walkthrough_at_a_tiny_size(stoppable, workdir, monkeypatch):
    tiny = [
        "model=tiny",
        "datamodule.tokenizer=bytes",
        "datamodule.seq_len=32",
        "trainer.max_steps=4",
    ]
    tiny += [
        "trainer.sample_tokens=2",
        "trainer.log_every_n_steps=1",
        "datamodule.val_tokens=256",
        "run_dir=logs/quickstart/default",
        fault("backward@2@SIGINT"),
    ]
    text = "".join(f"\n = Title {n} = \n\n Some text , {n} .\n" for n in range(200))
    commands = re.findall(
        r"^\$ baton (.*)", (ROOT / "docs/walkthrough.md").read_text(), re.MULTILINE
    )
    with HubStandIn() as hub:
        hub.publish(
            "Salesforce/wikitext",
            wikitext_files("wikitext-103-raw-v1", train=text, validation=text[:600]),
        )
        hub.redirect(monkeypatch, workdir)
        monkeypatch.setenv("BATON_CACHE", str(workdir / "cache"))
        codes = [stoppable(*shlex.split(c), *tiny * ("experiment=" in c)).code for c in commands]
    assert codes == [0, 130, 0, 0, 0, 0]
    assert column("logs/quickstart/default", "step") == ["1", "2", "3", "4"]
    assert Path("my-model/model.safetensors").exists()


@pytest.mark.slow
def test_the_three_studies_at_a_tiny_size(baton, workdir):
    """Each number of steps is divided by 50."""
    page = (ROOT / "docs/studies.md").read_text()
    tiny = ["datamodule.seq_len=16", "datamodule.val_tokens=256", "trainer.sample_tokens=0"]
    printed = []
    for command in re.findall(r"^\$ (.*)", page, re.MULTILINE):
        command = re.sub(
            r"(?:(?<=max_steps=)|(?<=n_steps=)|(?<=step[= ]))\d{3}[\d,]*",
            lambda found: ",".join(str(int(n) // 50) for n in found[0].split(",")),
            command,
        )
        program, *argv = shlex.split(command)
        if program != "baton":
            printed.append(subprocess.check_output(command, shell=True, text=True))
            continue
        if "experiment=" in command:
            argv += [*tiny, *["trainer.max_steps=4"] * ("max_steps" not in command)]
        result = baton(*argv)
        assert result.code == 0, result.err
        printed.append(result.out)

    def groups(folder):
        return json.loads(baton("compare", folder, "--json").out)

    assert [group["averaged"] for group in groups("logs/quickstart")] == [3, 3]
    assert sorted(group["tokens"] // 256 for group in groups("logs/long")) == [6, 12, 20, 24]
    assert Path("ablation.pdf").exists() and Path("cooldowns.png").exists()
    digests, skipped = (column(run, "batch_digest") for run in sorted(Path("logs/spike").iterdir()))
    assert skipped[:8] == digests[:6] + digests[8:]
    highest = max(column("logs/spike/base", "train/loss"), key=float)
    assert highest in printed[-4].split()[0] and f"{digests[5]} (as in metrics.csv)" in printed[-3]
