"""How the benchmarks find a length, a rate and a baseline, tried on made-up losses."""

import math
from types import SimpleNamespace

import pytest

from benchmarks.rates import best_factor
from benchmarks.time_to_loss import steps_to_reach, tuned_adamw


@pytest.mark.parametrize("steps", [20, 50, 79, 110])
def test_the_benchmark_finds_the_length_that_reaches_a_loss(steps):
    assert steps_to_reach(-math.log(steps), 100, lambda n: -math.log(n)) == pytest.approx(steps)


def test_the_benchmarks_do_not_extrapolate():
    assert math.isnan(steps_to_reach(-math.log(5), 100, lambda n: -math.log(n)))
    assert math.isnan(best_factor([5, 4, 3, 2, 1]))
    assert best_factor([(n - 0.5) ** 2 for n in range(-2, 3)]) == pytest.approx(2**0.5)


@pytest.mark.parametrize(("known", "schedule"), [([], "linear"), (["scheduler=cosine"], "cosine")])
def test_adamw_gets_its_best_rate_and_keeps_what_is_known(known, schedule):
    def loss(overrides):
        settings = dict(override.split("=") for override in overrides)
        is_linear = settings["scheduler"] == "linear"
        return abs(math.log(float(settings["optimizer.lr"]) / 8e-3)) - is_linear

    runs = SimpleNamespace(losses=lambda many: [*map(loss, many)])
    assert {"optimizer.lr=0.008", f"scheduler={schedule}"} <= {*tuned_adamw(runs, 400, known)}
