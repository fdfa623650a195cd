"""The drill's faults reach real attempts, and it notices a resume that is not exact."""

import pytest

from baton.runs.attempts import History
from benchmarks import chaos, own_code

pytestmark = pytest.mark.slow


class ForgetfulNet(own_code.Net):
    """Its count is wrongly marked as a cache, and so is in no checkpoint."""

    cache_attributes = ("count",)
    count = 0

    def forward(self, tokens):
        self.count += self.training
        return super().forward(tokens) * (1 + self.count / 1000)


def drill(folder, monkeypatch, faults, *overrides):
    """One rank meets these faults, each once its attempt has begun to take steps."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(chaos, "PHASES", [chaos.VALIDATION])
    monkeypatch.setattr(chaos.Drill, "_draw", lambda *_, **__: faults.pop(0) if faults else None)
    monkeypatch.setattr(chaos.shutil, "rmtree", lambda *_, **__: None)
    setup = chaos.Setup("own", [*chaos.SETUPS[-1].overrides, *overrides], [1])
    return chaos.Drill(setup, folder / "drill", steps=60, seed=0, watchdog=60).perform(len(faults))


def test_the_faults_that_it_counts_are_in_the_runs_own_records(tmp_path, monkeypatch):
    faults = [chaos.SHORT_STOP, "SIGHUP", chaos.DAMAGE, "SIGKILL"]
    done = drill(tmp_path, monkeypatch, list(faults))
    assert sorted(fault for fault, _ in done.hits.elements()) == sorted(faults)
    attempts = History(done.run).read()
    assert [attempt.cause for attempt in attempts] == ["SIGHUP", "killed", "finished"]
    assert attempts[1].start_step < attempts[0].saved_step  # the damaged one was passed over


def test_it_fails_when_a_resume_loses_state(tmp_path, monkeypatch):
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        drill(tmp_path, monkeypatch, ["SIGTERM"], f"++model._target_={__name__}.ForgetfulNet")
