"""What one step asks of a GPU, counted on the pretend device. Nothing is timed.

python -m benchmarks.step_counts [one] [fsdp] [ddp] [KEY=VALUE ...]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_table, train, use_pretend_gpus
from tests.gpu.step_counts import LAYOUTS, RUN, counts_of

if __name__ == "__main__":
    given = [word for word in sys.argv[1:] if "=" in word]
    if unknown := set(sys.argv[1:]) - {*LAYOUTS, *given}:
        raise SystemExit(f"{', '.join(unknown)}: not one of {', '.join(LAYOUTS)}.")
    use_pretend_gpus(2)
    found = {}
    for layout in [name for name in LAYOUTS if name in sys.argv] or LAYOUTS:
        with tempfile.TemporaryDirectory() as scratch:
            train(Path(scratch), *RUN, *LAYOUTS[layout], *given)
            found[layout] = counts_of(scratch)
    names = sorted(set().union(*found.values()))
    print_table(["A step", *found], [[n, *(f"{c[n]:,}" for c in found.values())] for n in names])
