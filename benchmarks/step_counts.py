"""What one step asks of a GPU, counted on the pretend device. Nothing is timed.

python -m benchmarks.step_counts [one] [fsdp] [ddp] [KEY=VALUE ...]
"""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ENVIRONMENT, ROOT, print_table, train
from tests.gpu.step_counts import LAYOUTS, RUN, counts_of

if __name__ == "__main__":
    given = [word for word in sys.argv[1:] if "=" in word]
    if unknown := set(sys.argv[1:]) - {*LAYOUTS, *given}:
        raise SystemExit(f"{', '.join(unknown)}: not one of {', '.join(LAYOUTS)}.")
    search_path = os.pathsep.join([str(ROOT / "tests/gpu/pretend"), ENVIRONMENT["PYTHONPATH"]])
    ENVIRONMENT.update(PYTHONPATH=search_path, PRETEND_GPUS="2", CUDA_VISIBLE_DEVICES="0,1")
    found = {}
    for layout in [name for name in LAYOUTS if name in sys.argv] or LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            train(Path(scratch), *RUN, *LAYOUTS[layout], *given)
            found[layout] = counts_of(scratch)
    names = sorted(set().union(*found.values()))
    print_table(["A step", *found], [[n, *(f"{c[n]:,}" for c in found.values())] for n in names])
