"""`requeue.decide`, against a stand-in for `scontrol` that gives answers which real SLURM gave."""

import time

import pytest

from baton.errors import BatonError
from baton.resilience import requeue, slurm
from baton.runs.attempts import Attempt, History

SHOWN = """JobId=7 JobName=a JobState=CANCELLED
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime={run} TimeLimit=1-00:00:00 TimeMin=N/A
   StartTime=2026-01-01T00:00:00 EndTime={end} Deadline=N/A
   PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime={preempted}
   ReqNodeList=(null) ExcNodeList=(null)
   Comment=JobState=FAILED PreemptTime=1
"""
RUNNING = {
    "state": "RUNNING",
    "reason": "None",
    "restarts": 0,
    "run": "23:00:00",
    "end": "2026-01-02T00:00:00",
    "preempted": "None",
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
            if self.failures and (failure := self.failures.pop(0)):
                raise failure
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
        ("error", TIMED_OUT, False, False, "error"),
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


def test_it_waits_out_an_hour_without_the_controller(controller, tmp_path):
    controller.failures = [DOWN] * 1800
    assert decide(tmp_path, "SIGUSR1")[0] and controller.clock == 3600


def test_a_requeue_whose_answer_was_lost_is_not_sent_twice(controller, tmp_path):
    controller.failures = [None, BatonError("Socket timed out on send/recv operation")]
    assert decide(tmp_path, "SIGUSR1")[0] and controller.requests.count("requeue") == 1
