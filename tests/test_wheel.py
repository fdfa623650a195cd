"""What `pip install` gives a user, away from the checkout."""

import shutil
import sys
import sysconfig
import venv

import pytest

from baton import __version__
from tests.support import ROOT, run_process


@pytest.mark.slow
def test_the_wheel_trains_resumes_and_samples(workdir):
    for name in ("src", "configs"):
        shutil.copytree(
            ROOT / name, workdir / "source" / name, ignore=shutil.ignore_patterns("*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, workdir / "source")
    built = run_process(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", "source"
    )
    assert built.returncode == 0, built.stderr
    shutil.rmtree(workdir / "source")

    # The libraries are borrowed, to save their download. The editable Baton beside them stays off.
    venv.create("env")
    python, (wheel,) = workdir / "env/bin/python", workdir.glob("dist/*.whl")
    installed = run_process(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel
    )
    assert installed.returncode == 0, installed.stderr
    (packages,) = workdir.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def baton(*argv, **variables):
        done = run_process(workdir / "env/bin/baton", *argv, PYTHONPATH="", **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert str(packages) in run_process(python, "-c", "import baton; print(baton)").stdout
    assert baton("--version") == f"baton {__version__}\n"
    assert "experiment=hf_wikitext" in baton("-sc", "query=bash", COMP_LINE="baton experiment=hf")
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [debug]\n")
    baton("-m", "hydra/launcher=submitit_local", "--config-dir", "conf", "experiment=mine")
    assert "resuming from step 20" in baton("resume", "logs/mine/default", "trainer.max_steps=21")
    assert baton(
        "generate", "logs/mine/default", "--prompt", "def ", "--max-tokens", "2"
    ).startswith("def ")
