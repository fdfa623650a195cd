"""Wall time to the loss of the best-tuned AdamW and cosine baseline, with the Muon recipe.

    python -m benchmarks.time_to_loss --plot docs/time-to-loss.png \\
        datamodule=files datamodule.path=wiki.test.raw

The baseline's rate is swept on the first seed. A schedule that decays has no meaningful midway
loss, so the recipe gets whole runs: the shortest of `--shares` whose loss is at least as low on
every seed. The two take turns. Time is that of the training steps.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.common import print_table, rows, spread, train

SHARED = ["experiment=quickstart", "trainer.log_every_n_steps=1", "trainer.sample_tokens=0"]
BASELINE = ["optimizer=adamw", "scheduler=cosine", "model.qk_norm=false", "model.zero_init=false"]


@dataclass
class Curve:
    seconds: list[float]  # since the first step began, at each step
    losses: list[float]
    val_loss: float


def measure(folder: Path, name: str, steps: int, seed: int, overrides: list[str]) -> Curve:
    run = folder / f"{name}-{steps}-{seed}"
    length = [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]
    train(run, *SHARED, *overrides, *length, f"seed={seed}")
    logged, seconds = rows(run), [0.0]
    for row in logged:
        seconds.append(seconds[-1] + int(logged[0]["tokens"]) / float(row["tokens_per_s"]))
    losses = [float(row["train/loss"]) for row in logged]
    curve = Curve(seconds[1:], losses, float(logged[-1]["val/loss"]))
    print(
        f"{name}, seed {seed}: {steps} steps, {seconds[-1]:.1f} s, {curve.val_loss:.4f}", flush=True
    )
    return curve


def plot(pairs: list[tuple[Curve, Curve]], path: str) -> None:
    from matplotlib import pyplot

    _, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for curves, label, colour in zip(
        zip(*pairs, strict=True), ("AdamW, cosine", "Muon recipe"), ("C0", "C1"), strict=True
    ):
        for curve in curves:
            axes.plot(curve.seconds, curve.losses, colour, alpha=0.35, linewidth=0.8)
        ends = [curve.seconds[-1] for curve in curves], [curve.val_loss for curve in curves]
        axes.plot(*ends, colour + "o", markeredgecolor="black", label=f"{label}: validation loss")
    target = statistics.mean(baseline.val_loss for baseline, _ in pairs)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(
        xlabel="Seconds of training",
        ylabel="Loss (lines: training)",
        ylim=(target - 0.3, target + 1.5),
    )
    axes.legend()
    pyplot.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="the corpus, tokenizer and model")
    parser.add_argument("--steps", type=int, default=280, help="of the baseline")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3, 8e-3])
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.25, 0.3, 0.35, 0.4, 0.5, 0.7, 1]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="write a PNG here (needs matplotlib)")
    parser.add_argument("--keep", help="a folder for the runs; finished ones are not repeated")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.keep or scratch)

        @cache
        def baseline(rate: float, seed: int) -> Curve:
            tuned = [f"optimizer.lr={rate}", f"scheduler.warmup_steps={args.steps // 10}"]
            return measure(
                folder, f"adamw-{rate}", args.steps, seed, [*args.overrides, *BASELINE, *tuned]
            )

        def recipe(steps: int, seed: int) -> Curve:
            return measure(folder, "muon", steps, seed, args.overrides)

        rate = min(args.rates, key=lambda rate: baseline(rate, 0).val_loss)
        for share in args.shares:
            steps, pairs = round(share * args.steps), []
            for seed in range(args.seeds):
                pairs.append((baseline(rate, seed), recipe(steps, seed)))
                if not (reached := pairs[-1][1].val_loss <= pairs[-1][0].val_loss):
                    break
            if reached:
                break
    print(f"\nThe best rate is {rate:g}. The recipe takes {steps} steps to its {args.steps}.\n")
    ratios = [slow.seconds[-1] / fast.seconds[-1] for slow, fast in pairs]
    print_table(
        ["Seed", "AdamW loss", "Seconds", "Recipe loss", "Seconds", "Reached", "Ratio"],
        (
            [
                seed,
                f"{slow.val_loss:.3f}",
                f"{slow.seconds[-1]:.1f}",
                f"{fast.val_loss:.3f}",
                f"{fast.seconds[-1]:.1f}",
                "yes" if fast.val_loss <= slow.val_loss else "no",
                f"{ratios[seed]:.2f}",
            ]
            for seed, (slow, fast) in enumerate(pairs)
        ),
    )
    print(f"Ratio: {spread(ratios)}")
    if args.plot:
        plot(pairs, args.plot)


if __name__ == "__main__":
    main()
