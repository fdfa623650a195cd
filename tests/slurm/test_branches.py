"""A sweep of branches, on nodes that cannot reach the Hub."""

import shutil

import pytest

from tests.evals.examples import parquet
from tests.hub_stand_in import HubStandIn
from tests.support import RUN_PY, assert_same_run, causes, gates

pytestmark = pytest.mark.slurm


def test_queued_branches_outlive_their_parent_and_a_warning_in_the_replay(
    cluster, base, baton, workdir, monkeypatch
):
    (parent := workdir / "parent").mkdir()
    (parent / "open_10").touch()
    changes = ["branch.cooldown=0.4", "datamodule=huggingface", "datamodule.path=acme/rows"]
    assert baton(*base, gates(10), "run_dir=parent").code == 0
    with HubStandIn() as hub:
        rows = [{"text": f"Row {n} says {n * n}."} for n in range(300)]
        hub.publish("acme/rows", {"train.parquet": parquet(rows)})
        submit = ["branch", parent, "-m", "hydra/launcher=submitit_slurm", "branch.step=5,11"]
        submit += [*changes, "hydra.launcher.wait=false", "run_dir=at${branch.step}"]
        held = "+hydra.launcher.additional_parameters.hold=true"
        said = cluster.ask(*RUN_PY, *submit, held, **hub.environment(workdir))
        hub.redirect(monkeypatch, workdir)
        for step in (5, 11):
            (workdir / f"local{step}").mkdir()
            (workdir / f"local{step}/open_10").touch()
            local = baton("branch", parent, f"branch.step={step}", *changes, f"run_dir=local{step}")
            assert local.code == 0, local.err
    jobs = [line.split()[2].rstrip(":") for line in said.splitlines()]
    shutil.rmtree(parent)
    assert "branch of parent, after step 11" in cluster.ask(*RUN_PY, "status", ".")
    cluster.ask("scontrol", "release", ",".join(jobs))
    cluster.reach_gate(jobs[1], workdir / "at11", 10)
    cluster.ask("scancel", "--signal=USR1", jobs[1])
    assert [cluster.final_state(job) for job in jobs] == ["COMPLETED"] * 2
    assert causes("at11") == ["SIGUSR1", "finished"]
    for step in (5, 11):
        assert_same_run(f"at{step}", f"local{step}")
    again = cluster.run(*RUN_PY, *submit)
    assert again.returncode == 0 and again.stderr.count("already finished") == 2
