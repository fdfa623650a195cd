"""A sweep's members are composed once for each choice of groups, and come out as Hydra's do."""

import pytest

from baton.cluster.submit import sweep
from baton.config.hydra import composition
from hydra_plugins.baton_launcher import _launchers

SUBMIT = ("-m", "hydra/launcher=submitit_slurm", "experiment=debug")


@pytest.fixture
def members(baton, workdir, monkeypatch):
    def of(*overrides):
        found = []
        monkeypatch.setattr(_launchers.signals, "release", lambda: None)
        monkeypatch.setattr(sweep, "submit", lambda members, *_: found.extend(members) or [])
        result = baton(*SUBMIT, *overrides)
        assert result.code == 0, result.err
        return [(m.config, m.settings | {"submitit_folder": None}) for m in found]

    return of


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer.lr=1e-3,2 optimizer=adamw,muon hydra.launcher.name=${optimizer.lr}",
        "+callbacks.a={_target_:a.B,n:0} callbacks.a.n=1,x,null +callbacks.a.m=${run_dir}",
        "optimizer.lr=1,2 optimizer={lr:3}",
        "+trainer.limit_val_batches=1,0.5 run_dir=out/${hydra:job.override_dirname}",
    ],
)
def test_members_are_what_hydra_composes(members, monkeypatch, overrides):
    def stock(loader, config, batch):
        return (loader.load_sweep_config(config, list(member)) for member in batch)

    quick = members(*overrides.split())
    monkeypatch.setattr(_launchers, "compose_members", stock)
    assert quick == members(*overrides.split()) and len(quick) > 1


def test_more_members_need_no_more_compositions(members, monkeypatch):
    loads, load = [], composition._stock_load
    monkeypatch.setattr(
        composition, "_stock_load", lambda *a, **k: loads.append(1) or load(*a, **k)
    )
    members("seed=1")
    for_one = len(loads)
    many = members("seed=range(5)", "optimizer.lr=0.1,0.2")
    assert len({config.run_dir for config, _ in many}) == 10 and len(loads) == 2 * for_one


def test_a_later_members_wrong_value_is_named(baton, workdir):
    result = baton(*SUBMIT, "seed=1,two")
    assert result.code == 2 and result.err.startswith("error: seed: Value 'two'")
