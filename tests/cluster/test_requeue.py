"""`requeue.decide`, against a stand-in for `scontrol` that gives answers which real SLURM gave."""

import signal
import sys
import time
from contextlib import suppress

import pytest

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import requeue
from baton.errors import BatonError, ChainEnded
from baton.runs.attempts import Attempt, Failure, History, nodes_left_out

SHOWN = """JobId=7 JobName=a JobState=CANCELLED
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime={run} TimeLimit=1-00:00:00 TimeMin=N/A
   StartTime=2026-01-01T00:00:00 EndTime={end} Deadline=N/A
   PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime={preempted}
   ReqNodeList=(null) ExcNodeList={excluded}
   Partition=low Features=(null)
   Comment=JobState=FAILED PreemptTime=1
"""
RUNNING = {
    "state": "RUNNING",
    "reason": "None",
    "restarts": 0,
    "run": "23:00:00",
    "end": "2026-01-02T00:00:00",
    "preempted": "None",
    "excluded": "(null)",
}
GRACE = {"preempted": "2026-01-01T23:00:00"}
CANCELLED = {"state": "COMPLETING"}
REQUEUED = {"state": "COMPLETING", "restarts": 1, "end": "Unknown"}
TIMED_OUT = {"state": "COMPLETING", "reason": "TimeLimit"}
DOWN = BatonError("Unable to contact slurm controller (connect failure)")


@pytest.fixture
def controller(monkeypatch):
    class Controller:
        def __init__(self):
            self.job, self.requests, self.failures, self.clock = dict(RUNNING), [], [], 0

        def run(self, *command):
            self.requests.append(command[1])
            if command[1] == "requeue":
                self.job |= REQUEUED | {"reason": "BeginTime"}
            if command[-1].startswith("ExcNodeList="):
                self.job["excluded"] = command[-1].removeprefix("ExcNodeList=") or "(null)"
            if self.failures and (failure := self.failures.pop(0)):
                raise failure
            if command[0] == "sinfo":
                return "n1 idle (null)\nn2 idle (null)\nn3 idle (null)\n"
            if "hostnames" in command:
                return command[-1].replace(",", "\n")
            return SHOWN.format(**self.job)

        def sleep(self, seconds):
            self.clock += seconds

        def monotonic(self):
            return self.clock

    stand_in = Controller()
    monkeypatch.setattr(slurm, "run", stand_in.run)
    monkeypatch.setattr(slurm, "time", stand_in)
    return stand_in


def decide(folder, cause, **limits):
    history, attempt = History(folder), Attempt(1, time.time(), cause=cause, job_id="7")
    history.write(attempt)
    return requeue.decide(history, attempt, requeue.Limits(**limits)), history.read()[0]


@pytest.mark.parametrize(
    ("cause", "job", "asks", "comes_back", "recorded"),
    [
        ("SIGUSR1", {}, True, True, "SIGUSR1"),
        ("SIGUSR1", {"state": "SUSPENDED"}, True, True, "SIGUSR1"),
        ("SIGUSR1", CANCELLED, False, False, "SIGUSR1"),
        ("SIGUSR1", TIMED_OUT, True, True, "SIGUSR1"),
        ("SIGUSR1", {"restarts": 1}, False, False, "SIGUSR1"),  # the job's next start is running
        ("outage", {}, True, True, "outage"),
        ("SIGTERM", {}, False, False, "SIGTERM"),
        ("SIGHUP", {}, False, False, "SIGHUP"),
        ("SIGTERM", GRACE, True, True, "SIGTERM"),
        ("SIGTERM", REQUEUED, False, True, "SIGTERM"),
        ("SIGTERM", TIMED_OUT, True, True, "time limit"),
        ("killed", {}, True, True, "killed"),
        ("killed", CANCELLED, False, False, "killed"),
        ("killed", {"run": "23:59:59"}, True, True, "time limit"),
        ("error", {}, True, True, "error"),
        ("error", CANCELLED, False, False, "error"),
        ("node fault", {}, True, True, "node fault"),
        ("finished", TIMED_OUT, False, False, "finished"),
    ],
)
def test_the_decision(controller, tmp_path, cause, job, asks, comes_back, recorded):
    controller.job |= job
    answer, attempt = decide(tmp_path, cause)
    assert ("requeue" in controller.requests, answer, attempt.cause) == (asks, comes_back, recorded)


def test_a_preemption_is_free_and_a_warning_is_not(controller, tmp_path):
    with pytest.raises(BatonError, match="are spent"):
        decide(tmp_path / "warned", "SIGUSR1", max_timeouts=0)
    assert "are spent" in History(tmp_path / "warned").read()[0].gave_up
    controller.job |= GRACE
    assert decide(tmp_path / "preempted", "SIGTERM", max_timeouts=0)[0]


CUBLAS = Failure("error", "RuntimeError: cuBLAS at 0x7f01, 3 MiB free", 9, traceback="Traceback: x")
BAD_INPUT = Failure("error", "No files matched.", 0, is_bad_input=True)
NO_CUDA = Failure("node fault", "Error 802", 8)


@pytest.mark.parametrize(
    ("failures", "steps_done", "ending"),
    [
        ([CUBLAS], 0, None),
        ([CUBLAS, CUBLAS._replace(step=10)], 5, None),
        ([CUBLAS, CUBLAS._replace(message="RuntimeError: Triton Error")], 5, None),
        (
            [CUBLAS, CUBLAS._replace(message="RuntimeError: cuBLAS at 0xa2, 41 MiB free")],
            5,
            "twice",
        ),
        ([CUBLAS, NO_CUDA, CUBLAS], 5, "twice, at step 9"),
        ([CUBLAS._replace(step=step) for step in range(4)], 5, "max_crashes"),
        ([NO_CUDA, NO_CUDA], 5, None),  # as on two broken nodes
        ([BAD_INPUT], 0, "input is wrong"),
        ([BAD_INPUT], 5, None),  # as when one node has lost a mount
        ([BAD_INPUT, BAD_INPUT], 5, "twice"),
    ],
)
def test_repetition_ends_a_chain(controller, tmp_path, failures, steps_done, ending):
    history = History(tmp_path)
    history.write(Attempt(1, 0, cause="error", job_id="an earlier job", step=steps_done))
    history.write_failure(1, 0, CUBLAS)
    for number, failure in enumerate(failures, 2):
        history.write(Attempt(number, 0, job_id="7"))
        history.write_failure(number, number % 2, failure)
    if not ending:
        assert requeue.decide(history, history.read()[-1], requeue.Limits())
        return
    with pytest.raises(ChainEnded, match=ending):
        requeue.decide(history, history.read()[-1], requeue.Limits())
    assert "requeue" not in controller.requests and ending in history.read()[-1].gave_up


@pytest.mark.parametrize("later_start", [0, 9000])
def test_a_failed_start_repeats_only_from_the_same_checkpoint(tmp_path, later_start):
    history = History(tmp_path)
    for number, start in enumerate((0, later_start), 1):
        history.write(Attempt(number, 0, job_id="7", start_step=start, step=start))
        history.write_failure(number, 0, Failure("error", "OSError: Stale file handle"))
    assert bool(requeue.final_failure(history, history.read()[-1])) == (later_start == 0)


def test_a_failure_as_release_2_stored_it_is_read(tmp_path):
    (history := History(tmp_path)).write(Attempt(1, 0))
    (history.folder / "1.rank1.failure").write_text('["error", "ValueError: x"]')
    assert [(a.cause, a.message) for a in history.read()] == [("error", "ValueError: x")]


def test_asking_again_after_a_requeue_changes_nothing(controller, tmp_path):
    _, attempt = decide(tmp_path, "SIGUSR1")
    assert requeue.decide(history := History(tmp_path), attempt, requeue.Limits())
    assert controller.requests.count("requeue") == 1 and not history.read()[0].preempted


def test_a_task_leaves_the_waiting_to_its_script(controller, tmp_path, monkeypatch):
    monkeypatch.setenv(slurm.SCRIPT_REQUEUES, "1")
    controller.failures = [BatonError("Protocol authentication error")]
    with pytest.raises(BatonError, match="authentication"):
        decide(tmp_path, "SIGUSR1")
    assert controller.clock == 0


def test_it_waits_out_an_hour_without_the_controller(controller, tmp_path):
    controller.failures = [DOWN] * 1800
    assert decide(tmp_path, "SIGUSR1")[0] and controller.clock == 3600


def test_a_requeue_whose_answer_was_lost_is_not_sent_twice(controller, tmp_path):
    controller.failures = [None, BatonError("Socket timed out on send/recv operation")]
    assert decide(tmp_path, "SIGUSR1")[0] and controller.requests.count("requeue") == 1


@pytest.mark.parametrize("killed_after", range(2, 6), ids=lambda count: f"{count} commands")
def test_exclusions_survive_a_kill_after_the_requeue(
    controller, tmp_path, monkeypatch, killed_after
):
    """Rank 0 is killed as a command returns, and `baton retry` decides again. n3 is the user's."""
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    history, excluded = History(tmp_path), "n3"
    crash = Attempt(1, 0, job_id="7", nodes="n2")
    progress = Attempt(2, 0, job_id="7", nodes="n1", cause="SIGUSR1", saved_step=9)
    for attempt, kept_off in ((crash, ["n2"]), (progress, [])):
        history.write(attempt)
        controller.job = RUNNING | {"excluded": excluded}
        controller.failures = [None] * (killed_after - 1) + [SystemExit()]
        with suppress(SystemExit):
            requeue.decide(history, attempt, requeue.Limits())
        controller.failures = []
        assert requeue.decide(history, history.read()[-1], requeue.Limits())
        excluded = controller.job["excluded"]
        assert excluded.split(",") == ["n3", *kept_off]
        assert nodes_left_out(history.read()) == kept_off


def test_a_node_may_return_after_a_requeue_by_slurm_itself(controller, tmp_path):
    history = History(tmp_path)
    history.write(Attempt(1, 0, job_id="7", crashed_on="n2", left_out=["n2"]))
    history.write(Attempt(2, 0, job_id="7", cause="SIGTERM", saved_step=9))
    controller.job |= REQUEUED | {"excluded": "n2"}
    assert requeue.decide(history, history.read()[-1], requeue.Limits())
    assert controller.job["excluded"] == "(null)"


def test_a_command_outlives_the_term_that_follows_a_requeue():
    terminated = f"import os; os.kill(os.getpid(), {signal.SIGTERM.value}); print('done')"
    assert slurm.run(sys.executable, "-c", terminated) == "done\n"
