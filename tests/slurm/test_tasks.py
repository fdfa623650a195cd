"""`callbacks=tasks` on nodes that cannot reach the Hub."""

import pytest

from tests.evals.examples import ROWS, logged, parquet, scoring, write_task
from tests.evals.watchers import sabotage
from tests.hub_stand_in import HubStandIn
from tests.support import assert_same_run, causes

pytestmark = pytest.mark.slurm


def test_submission_fetches_a_task_and_a_warning_cuts_it_short(cluster, base, reference, workdir):
    """The sandbox's nodes have a network of their own, which the stand-in is not on."""
    (folder := workdir / "tasks").mkdir()
    write_task(folder, "quiz", dataset_path="acme/quiz", dataset_kwargs=None)
    argv = [*base, *scoring(folder, ["quiz"], every=8), "run_dir=run", sabotage(8, "wait")]
    with HubStandIn() as hub:
        hub.publish("acme/quiz", {"test.parquet": parquet(ROWS)})
        (job,) = cluster.submit(*argv, **hub.environment(workdir))
    cluster.until(job, (workdir / "run" / ".sabotaged_8_wait").exists)
    cluster.ask("scancel", "--signal=USR1", job)
    assert cluster.final_state(job) == "COMPLETED" and causes("run") == ["SIGUSR1", "finished"]
    log = (workdir / "run" / "train.log").read_text()
    assert log.index("resuming from step 8") < log.index("step 8/16  quiz/acc")
    assert [*logged("run")] == [8, 16]
    assert_same_run("run", reference())
