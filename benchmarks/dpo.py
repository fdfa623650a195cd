"""DPO's pairs a second and peak memory, against TRL's `DPOTrainer`, on SmolLM2-135M.

    python -m benchmarks.dpo --turns 2

The two take turns, each in a fresh process, in fp32 on the CPU. TRL gets the pairs that Baton has
trained on, in as many steps. The pairs are generated: passages of Python's own documentation, of
log-normal lengths. The first step is not timed, and memory is read when the last one ends.
"""

import argparse
import json
import math
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import BATON, ENVIRONMENT, print_table, spread

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ_LEN = 512
# The median words of a prompt and of each reply. A word is about 1.4 tokens.
MEDIAN_WORDS = {"prompt": 30, "chosen": 45, "rejected": 45}


def write_pairs(path: Path, count: int = 300) -> None:
    words = re.findall(r"[A-Za-z,.]+", " ".join(text for _, text in sorted(topics.items())))
    rng = random.Random(0)

    def passage(median: int) -> str:
        start, length = rng.randrange(len(words)), math.ceil(median * rng.lognormvariate(0, 0.6))
        return " " + " ".join(words[start : start + length])

    with path.open("w") as file:
        for number in range(count):
            pair = {name: passage(median) for name, median in MEDIAN_WORDS.items()}
            print(json.dumps(pair | {"prompt": f"#{number}#{pair['prompt']}"}), file=file)


def now(clock: str) -> float:
    return time.process_time() if clock == "cpu" else time.perf_counter()


def report(seconds: float, **more: object) -> None:
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps({"seconds": seconds, "peak_gb": peak_gb, **more}), flush=True)


def measure_baton(clock: str):
    """Return a callback that notes each step's pairs, and ends the process before it validates."""
    from lightning.pytorch import Callback  # here, or it would count in TRL's memory too

    steps, ends = [], []

    class Measure(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
            ends.append(now(clock))
            text = module.tokenizer.decode(batch.tokens.flatten().tolist())
            steps.append([int(number) for number in re.findall(r"#(\d+)#", text)])
            if len(steps) == trainer.max_steps:
                report(ends[-1] - ends[0], steps=steps)
                os._exit(0)

    return Measure()


def train_with_trl(folder: Path, args: argparse.Namespace) -> None:
    """Its reference pass is made ahead, which costs no more time and spares it a second model."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    records = [json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()]
    first, *later = json.loads((folder / "steps.json").read_text())
    timed = [records[number] for step in later for number in step]
    passes = math.ceil(len(timed) / len(later) / args.trl_pairs_a_pass)
    shortest = min((records[number] for number in first), key=lambda pair: len(str(pair)))
    warm_up = [shortest] * passes * args.trl_pairs_a_pass
    ends, reference_seconds = [], []

    class Timer(TrainerCallback):
        def on_step_end(self, *args, **kwargs) -> None:
            ends.append(now(clock))

    class Timed(DPOTrainer):
        def compute_ref_log_probs(self, *args):
            began = now(clock)
            result = super().compute_ref_log_probs(*args)
            reference_seconds.append(now(clock) - began)
            return result

        def _get_train_sampler(self, dataset):
            return torch.utils.data.SequentialSampler(dataset)

    clock = args.clock
    settings = DPOConfig(
        str(folder / "trl"),
        per_device_train_batch_size=args.trl_pairs_a_pass,
        gradient_accumulation_steps=passes,
        num_train_epochs=1,
        precompute_ref_log_probs=True,
        gradient_checkpointing=args.recompute,
        optim="adamw_torch_fused",
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    data = Dataset.from_list(warm_up + timed)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if args.lora else None
    Timed(model, args=settings, train_dataset=data, callbacks=[Timer()], peft_config=lora).train()
    report(ends[-1] - ends[0] + sum(reference_seconds[passes:]))


def measured(*command: str) -> dict:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=ENVIRONMENT | quiet, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def train_with_baton(folder: Path, turn: int, args: argparse.Namespace) -> dict:
    return measured(
        *(*BATON, "experiment=dpo", f"init_from={MODEL}", f"run_dir={folder}/run{turn}"),
        *(f"datamodule.path={folder}/pairs.jsonl", f"datamodule.seq_len={SEQ_LEN}"),
        *(f"datamodule.batch_size={args.rows}", "datamodule.micro_batch_size=1"),
        *(f"trainer.max_steps={1 + args.steps}", "logger=none"),
        f"adapter={'lora' if args.lora else 'none'}",
        f"trainer.activation_checkpointing={args.recompute}",
        f"+callbacks.measure={{_target_:benchmarks.dpo.measure_baton,clock:{args.clock}}}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1, help="how many are timed")
    parser.add_argument("--rows", type=int, default=2, help=f"of {SEQ_LEN} tokens, in a step")
    parser.add_argument("--trl_pairs_a_pass", type=int, default=1, help="more need more padding")
    parser.add_argument("--lora", action="store_true", help="both train an adapter of rank 16")
    parser.add_argument("--recompute", action="store_true", help="both recompute activations")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    parser.add_argument("--as_trl", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_trl:
        train_with_trl(args.as_trl, args)
        return

    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pairs(folder / "pairs.jsonl")
        for turn in range(args.turns):
            ours.append(train_with_baton(folder, turn, args))
            (folder / "steps.json").write_text(json.dumps(ours[-1]["steps"]))
            as_trl = ("-m", "benchmarks.dpo", *sys.argv[1:], f"--as_trl={folder}")
            theirs.append(measured(sys.executable, *as_trl))

    pairs = sum(map(len, ours[0]["steps"][1:]))
    speeds = [[pairs / turn["seconds"] for turn in turns] for turns in (ours, theirs)]
    peaks = [[turn["peak_gb"] for turn in turns] for turns in (ours, theirs)]
    lines = [[name, spread(speeds[n]), spread(peaks[n])] for n, name in enumerate(("Baton", "TRL"))]
    ratios = [statistics.median(a) / statistics.median(b) for a, b in (speeds, peaks)]
    print(f"{pairs} pairs are timed in each turn, by the {args.clock} clock.\n")
    lines.append(["Baton / TRL", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Trainer", "Pairs/s", "Peak memory, GB"], lines)


if __name__ == "__main__":
    main()
