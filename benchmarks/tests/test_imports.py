"""Most benchmarks are too long to run here, so at least see that what they import is there."""

import pkgutil
from importlib import import_module

import benchmarks
from benchmarks import forked


def test_every_benchmark_can_be_imported():
    names = [f"benchmarks.{found.name}" for found in pkgutil.iter_modules(benchmarks.__path__)]
    assert "benchmarks.throughput" in names
    # The fork server would pass over a module that has moved, and the drill would only be slower.
    for name in (*names, *forked._IMPORTED):
        import_module(name)
