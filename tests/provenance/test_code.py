"""A run keeps its code, and each command uses that."""

import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import xxhash

from baton import api
from baton.engine import trainer
from baton.errors import InputError
from baton.runs.attempts import History
from tests.provenance.project import OWN, STOP, advice, edit, printed, succeeds
from tests.support import losses, saved

WATCH = """
import lightning

class Watch(lightning.Callback):
    def on_train_start(self, trainer, module):
        print("first version")
"""


def runs():
    return sorted(Path("logs/debug").iterdir())


def break_it():
    edit("net.py", "return 1 *", "return -50 *")


@pytest.fixture
def stopped(project, baton):
    """The losses of a whole run, beside which `run` has been stopped after a step."""
    succeeds(baton(*OWN, "run_dir=whole"))
    assert baton(*OWN, STOP, "run_dir=run").code == 75
    return losses("whole")


def test_each_of_a_refusals_three_commands_works(stopped, baton):
    break_it()
    refusal = baton(*OWN, "run_dir=run")
    assert "net.py has changed" in refusal.err and saved("run") == [1]
    shutil.copytree("run", "copy", symlinks=True)

    stored = succeeds(baton(*advice(refusal, "To continue with the stored"), "trainer.max_time=99"))
    assert losses("run") == stopped and "Using the stored net.py" in stored.err

    shutil.rmtree("run")
    Path("copy").rename("run")
    succeeds(baton(*advice(refusal, "To continue with the edit"), "trainer.max_time=99"))
    assert losses("run")[0] == stopped[0] and losses("run")[1] != stopped[1]
    assert History(Path("run")).read()[-1].changes == ["The code changed after step 1: net.py."]
    shown = succeeds(baton("status", "run", "--diff")).out
    assert "-        return 1 *" in shown and "+        return -50 *" in shown

    succeeds(baton(*advice(refusal, "To start a new run")))
    (anew,) = Path().glob("run__code-*")
    assert losses(anew)[0] != stopped[0]
    groups = printed(baton("compare", ".", "--json"))
    assert [len(group["runs"]) for group in groups] == [1, 1, 1]
    assert "net.py changed after step 1" in succeeds(baton("compare", ".")).out

    # A branch replays each step with the code that made it, also with no checkpoint between.
    for step in saved("run")[:-1]:
        shutil.rmtree(f"run/checkpoints/step_{step}")
    Path("net.py").unlink()
    succeeds(baton("branch", "run", "branch.step=3", "run_dir=branch", "trainer.max_time=99"))
    assert losses("branch") == losses("run")


def test_a_finished_run_is_left_alone_and_found_again(project, baton):
    succeeds(baton(*OWN))
    (first,) = runs()
    edit("net.py", "class", "# Only a comment.\nclass")
    assert "already finished" in succeeds(baton(*OWN)).err
    break_it()
    assert "net.py has changed" in baton(*OWN, f"run_dir={first}").err
    assert baton(*OWN, f"run_dir={first}", "code=current").code == 2
    assert baton(*OWN, STOP).code == 75
    assert "resuming from step 1" in succeeds(baton(*OWN)).err
    assert len(runs()) == 2 and losses(runs()[1]) != losses(first)
    edit("net.py", "return -50 *", "return 1 *")
    assert f"{first} is already finished" in succeeds(baton(*OWN)).err


def test_the_commands_work_once_the_project_has_moved_on_or_is_gone(stopped, baton):
    def results(export):
        loss = printed(baton("eval", "whole", "--trust_code", "--json"))["loss"]
        text = succeeds(
            baton("generate", "whole", "--trust_code", "--max_tokens=8", "--seed=0")
        ).out
        succeeds(baton("export", "whole", export, "--trust_code"))
        with torch.no_grad():
            logits = api.load("whole", trust_code=True).model(torch.arange(4)[None])
        return loss, text, Path(export, "net.py").read_text(), logits.tolist()

    before = results("first")
    break_it()
    assert results("second") == before
    Path("net.py").unlink()
    assert results("third") == before
    succeeds(baton("resume", "run", "trainer.max_time=99"))
    assert losses("run") == stopped


def test_a_branch_takes_an_edit_only_if_asked_and_is_then_another_run(stopped, baton):
    break_it()
    succeeds(baton("branch", "whole", "branch.step=4"))
    succeeds(baton("branch", "whole", "branch.step=4", "code=current"))
    same, edited = sorted(Path().glob("whole__*"))
    assert losses(same) == stopped
    assert losses(edited)[:4] == stopped[:4] and losses(edited)[4] != stopped[4]


def test_a_requeue_goes_on_with_the_stored_code(stopped, baton, monkeypatch):
    break_it()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    succeeds(baton(*OWN, "run_dir=run"))
    assert losses("run") == stopped


@pytest.mark.parametrize("file", ["watch.py", "net.py"])
def test_a_callback_that_only_watches_may_change(project, baton, file):
    with Path(file).open("a") as source:
        source.write(WATCH)
    command = [*OWN, f"+callbacks.watch._target_={file[:-3]}.Watch", "run_dir=run", STOP]
    assert "first version" in baton(*command).out
    edit(file, "first version", "second version")
    assert "second version" in baton(*command).out
    Path(file).unlink()
    assert "second version" in baton("resume", "run").out
    assert saved("run")[-1] == 3
    assert not any(attempt.changes for attempt in History(Path("run")).read())


def test_compare_parts_a_callback_from_its_control(project, baton):
    Path("watch.py").write_text(WATCH)
    for seed in (0, 1):
        short = [*OWN, "trainer.max_steps=1", f"seed={seed}"]
        succeeds(baton(*short, f"run_dir=runs/{seed}"))
        succeeds(baton(*short, f"run_dir=runs/w{seed}", "+callbacks.w._target_=watch.Watch"))
    assert [group["averaged"] for group in printed(baton("compare", "runs", "--json"))] == [2, 2]


def test_the_commit_is_recorded(project, baton):
    git = ["git", "-c", "user.name=n", "-c", "user.email=n@example.org"]
    for words in ("init -q", "add net.py", "commit -qm first"):
        subprocess.run([*git, *words.split()], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    baton(*OWN, STOP, "run_dir=run")
    assert f"commit {commit}" in succeeds(baton("status", "run")).out


def test_damage_to_the_record_or_the_runs_copy_loses_nothing(stopped, baton):
    shutil.rmtree("run/code")
    Path("run/provenance.json").write_text("{")
    break_it()
    assert baton(*OWN, "run_dir=run").code == 2
    succeeds(baton("resume", "run", "trainer.max_time=99"))
    assert losses("run") == stopped


def test_a_run_with_only_checksums_of_its_code_continues(stopped, baton):
    """Such are the runs of release 2."""
    for folder in Path("run").rglob("code"):
        shutil.rmtree(folder)
    Path("run/provenance.json").unlink()
    manifest = Path("run/checkpoints/step_1/manifest.json")
    listed = json.loads(manifest.read_text())
    listed["files"] = {k: v for k, v in listed["files"].items() if not k.startswith("code/")}
    manifest.write_text(json.dumps(listed))
    sources = {"net.py": xxhash.xxh3_64_hexdigest(Path("net.py").read_bytes())}
    Path("run/versions.json").write_text(json.dumps({"torch": "", "sources": sources}))
    shutil.rmtree(".state")
    shutil.copytree("run", "edited", symlinks=True)

    assert len(printed(baton("compare", "run", "whole", "--json"))) == 1
    succeeds(baton("resume", "run", "trainer.max_time=99"))
    assert losses("run") == stopped

    break_it()
    del sys.modules["net"]
    assert "net.py changed since" in succeeds(baton("eval", "edited", "--trust_code")).err
    refusal = baton(*OWN, "run_dir=edited")
    assert "stored code" not in refusal.err
    succeeds(baton(*advice(refusal, "To continue with the edit"), "trainer.max_time=99"))
    assert "net.py changed after step 1" in succeeds(baton("compare", "edited")).out


SCRIPT = """
import lightning, torch
from baton.api import Trainer
WIDTH = 4
def squared(x):
    return x.square().mean()
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(WIDTH, 1)
    def training_step(self, x):
        return squared(self.layer(x)) / self.trainer.world_size
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.ones(4, WIDTH), 2)
trainer = Trainer(default_root_dir="run", max_epochs=1, logger=False)
trainer.fit(Line(), loader)
"""


def test_a_script_may_change_how_it_trains_but_not_what(project, baton, monkeypatch):
    def run_script():
        script = types.ModuleType("__main__")
        script.__file__ = "script.py"
        monkeypatch.setitem(sys.modules, "__main__", script)
        monkeypatch.setattr(trainer, "_fitted_folders", {})
        exec(Path("script.py").read_text(), vars(script))

    Path("script.py").write_text(SCRIPT)
    run_script()
    edit("script.py", "max_epochs=1", "max_epochs=2")
    run_script()
    assert saved("run")[-1] == 4
    edit("script.py", "x.square()", "x.abs()")
    with pytest.raises(InputError, match=r"__main__\.py changed"):
        run_script()
    assert "+    return x.abs().mean()" in succeeds(baton("status", "run", "--diff")).out
    edit("script.py", "max_epochs=2", "max_epochs=3")
    monkeypatch.setenv("BATON_ACCEPT_CHANGES", "1")
    run_script()
    assert (
        "__main__.py changed after step 4" in succeeds(baton("compare", "run", "--metric=step")).out
    )


def test_an_edit_that_fails_at_once_is_forgotten(stopped, baton):
    edit("net.py", "return 1 *", "assert not self.training\n        return 1 *")
    assert baton("resume", "run", "code=current").code == 1
    succeeds(baton("resume", "run", "trainer.max_time=99"))
    assert losses("run") == stopped
    assert len(printed(baton("compare", "run", "whole", "--json"))) == 1


def test_a_branch_is_refused_after_an_edit_of_its_own_new_class(stopped, baton):
    Path("watch.py").write_text(WATCH)
    command = ["branch", "whole", "branch.step=4", "+callbacks.w._target_=watch.Watch"]
    succeeds(baton(*command, "+callbacks.w.changes_result=true"))
    edit("watch.py", "first", "second")
    assert "watch.py has changed" in baton(*command, "+callbacks.w.changes_result=true").err
