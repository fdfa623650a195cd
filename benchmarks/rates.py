"""Whether the best rate of `recipe=fast` stays put when the width or the batch changes.

    python -m benchmarks.rates --plot docs/rates.png

All four of the recipe's rates are multiplied together. Every run has the same tokens.
"""

import argparse
import math
from pathlib import Path

import yaml

from benchmarks import corpus
from benchmarks.common import ROOT, print_table
from benchmarks.runs import Runs, length, shape

FACTORS = (0.25, 0.5, 1, 2, 4)
LAYERS, SEQUENCES, SEQ_LEN = 2, 2048, 256
# Width, and sequences a step.
PANELS = {
    "Width": {f"{width}": (width, 16) for width in (64, 128, 256)},
    "Tokens a step": {f"{batch * SEQ_LEN:,}": (64, batch) for batch in (4, 16, 64)},
}


def overrides(width: int, batch: int, factor: float) -> list[str]:
    stated = yaml.safe_load((ROOT / "configs/recipe/fast.yaml").read_bytes())["optimizer"]
    rates = [f"optimizer.{key}={factor * stated[key]:g}" for key in stated if key.endswith("lr")]
    sizes = [*shape(width, LAYERS), f"datamodule.batch_size={batch}", *length(SEQUENCES // batch)]
    return ["recipe=fast", *sizes, *rates]


def best_factor(losses: list[float]) -> float:
    """The bottom of the parabola through the lowest loss and its neighbours, in log(rate)."""
    at = losses.index(min(losses))
    if at in (0, len(losses) - 1):
        return math.nan
    below, middle, above = losses[at - 1 : at + 2]
    return FACTORS[at] * 2 ** ((below - above) / (2 * (below - 2 * middle + above)))


def plot(curves: dict[str, dict[str, list[float]]], path: str) -> None:
    from matplotlib import pyplot

    _, panels = pyplot.subplots(1, len(curves), figsize=(8, 3.4), layout="constrained")
    for axes, (title, lines) in zip(panels, curves.items(), strict=True):
        for label, losses in lines.items():
            axes.plot(FACTORS, losses, "o-", label=label)
        axes.set(xscale="log", xlabel="Rates, as a multiple of the recipe's")
        axes.set_xticks(FACTORS, map(str, FACTORS))
        axes.minorticks_off()
        axes.legend(title=title)
    panels[0].set_ylabel("Validation loss")
    pyplot.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="write a PNG here")
    parser.add_argument("--keep", type=Path, default=Path("logs/time_to_loss"), help="the runs")
    args = parser.parse_args()
    runs = Runs(args.keep, corpus.build(args.keep / "corpus"))
    sizes = dict.fromkeys(size for lines in PANELS.values() for size in lines.values())
    runs.losses(overrides(*size, factor) for size in sizes for factor in FACTORS)
    curves = {
        title: {
            label: runs.losses(overrides(*size, factor) for factor in FACTORS)
            for label, size in lines.items()
        }
        for title, lines in PANELS.items()
    }
    for title, lines in curves.items():
        print_table(
            [title, *(f"x {factor}" for factor in FACTORS), "Best"],
            (
                [label, *(f"{loss:.3f}" for loss in losses), f"{best_factor(losses):.2f}"]
                for label, losses in lines.items()
            ),
        )
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
