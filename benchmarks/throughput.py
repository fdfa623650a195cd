"""Tokens a second and peak memory: a whole Baton step beside its peers in a bare loop.

Each contender is a process of its own. On a CPU they take turns, so a noisy machine slows them
alike. On a GPU they run one after another, since each needs its memory.
It runs on CUDA where there is one, needs no network, and leaves out peers that are not installed:

    make bench
    python -m benchmarks.throughput --shapes gpt_124m gpt_1b --batch_size 16 --steps 20
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch
import yaml

from baton.config.schema import ModelConfig
from baton.models import cost
from baton.parallel.gpus import peak_flops
from benchmarks.common import BATON, ENVIRONMENT, GPT_40M, ROOT, print_table, spread
from benchmarks.contenders import DEVICE, now

SEQ_LEN, VOCAB_SIZE = 1024, 50257
SHAPES = {p.stem: yaml.safe_load(p.read_text()) for p in ROOT.glob("configs/model/*.yaml")}
SHAPES["77m"] = {"dim": 512, "n_layers": 8, "n_heads": 8, "n_kv_heads": 4, "mlp_dim": 1536}
SHAPES["77m"]["tie_embeddings"] = False
# (peer, compiled)
PEERS = [("transformers", False), ("transformers", True), ("litgpt", False), ("litgpt", True)]
# Baton sets up the CPU's allocator. No peer does, but their users could.
LENT = "with Baton's allocator settings"
KEEP_FREED_MEMORY = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]


def best_matrix_rate() -> float:
    """FLOP/s of the fastest of a few large products."""
    dtype, scale = (torch.bfloat16, 4) if DEVICE == "cuda" else (torch.float32, 1)
    best = 0.0
    for m, k, n in ((2048, 2048, 2048), (4096, 512, 1536), (4096, 1024, 1024)):
        a, b, c = (
            torch.randn(rows * scale, columns * scale, dtype=dtype, device=DEVICE)
            for rows, columns in ((m, k), (k, n), (m, n))
        )
        for _ in range(5):
            began = now()
            torch.mm(a, b, out=c)
            best = max(best, 2 * m * k * n * scale**3 / (now() - began))
    return best


def commands(shape: dict, batch_size: int, folder: str) -> dict[str, list[str]]:
    ours = [*BATON, *GPT_40M, *(f"model.{key}={value}" for key, value in shape.items())]
    # Which ids occur does not change the work, so bytes stand in for GPT-2's tokenizer.
    ours += ["datamodule.tokenizer=bytes", f"model.vocab_size={VOCAB_SIZE}"]
    ours += [f"datamodule.{key}={batch_size}" for key in ("batch_size", "micro_batch_size")]
    ours += ["trainer.max_steps=100000", "trainer.val_check_interval=100000"]
    ours += ["checkpoint.every_n_steps=null", "checkpoint.every_n_minutes=null"]
    ours += ["+callbacks.turnstile._target_=benchmarks.contenders.Turnstile"]
    found = {
        f"Baton, {mode}": [
            *ours,
            f"trainer.compile={mode == 'compiled'}",
            f"run_dir={folder}/{mode}",
        ]
        for mode in ("eager", "compiled")
    }
    for peer, compiled in (entry for entry in PEERS if find_spec(entry[0])):
        work = json.dumps([peer, compiled, shape | {"vocab_size": VOCAB_SIZE}, batch_size, SEQ_LEN])
        name = f"{peer}, {'compiled' if compiled else 'eager'}"
        found[name] = [sys.executable, "-m", "benchmarks.contenders", work]
        if (peer, compiled, DEVICE) == ("litgpt", True, "cpu"):
            found[f"{name}, {LENT}"] = [*KEEP_FREED_MEMORY, *found[name]]
    return found


def take_turn(name: str, process: subprocess.Popen, steps: int, folder: str) -> dict:
    print(steps, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise SystemExit(f"{name} failed:\n{Path(folder, name).read_text()[-3000:]}")
    return json.loads(line)


def take_turns(
    contenders: dict[str, list[str]], args: argparse.Namespace, folder: str, limits: list[float]
) -> dict[str, list[dict]]:
    processes = {}
    with ExitStack() as stack:
        for name, command in contenders.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            errors = stack.enter_context(Path(folder, name).open("w"))
            process = subprocess.Popen(command, env=ENVIRONMENT, stderr=errors, **pipes)
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes[name] = process
            take_turn(name, process, args.steps, folder)  # to warm up, and to compile
        turns: dict[str, list[dict]] = {name: [] for name in processes}
        for _ in range(args.repeats):
            limits.append(best_matrix_rate())
            for name, process in processes.items():
                turns[name].append(take_turn(name, process, args.steps, folder))
    return turns


def race(shape_name: str, args: argparse.Namespace) -> None:
    shape, turns, limits = SHAPES[shape_name], {}, []
    with tempfile.TemporaryDirectory() as folder:
        entered = [
            (name, command)
            for name, command in commands(shape, args.batch_size, folder).items()
            if name.startswith(("Baton", args.peer))
            and name.partition(", ")[2].startswith(args.mode)
        ]
        for heat in [[one] for one in entered] if DEVICE == "cuda" else [entered]:
            turns |= take_turns(dict(heat), args, folder, limits)

    tokens = args.steps * args.batch_size * SEQ_LEN
    rates = {name: [tokens / turn["seconds"] for turn in taken] for name, taken in turns.items()}
    median = {name: statistics.median(values) for name, values in rates.items()}
    fastest = max((name for name in median if "Baton" not in name), key=median.get)
    model = ModelConfig(**shape, vocab_size=VOCAB_SIZE)
    flops = cost.flops_per_token(model, SEQ_LEN)
    device = (
        torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} cores"
    )
    peak = peak_flops(device)
    print(f"{shape_name}: {args.batch_size} x {SEQ_LEN} tokens a step, on {device}.")
    print(f"The limit: {max(limits) / 1e9:,.0f} GFLOP/s, {max(limits) / flops:,.0f} tokens/s.\n")
    print_table(
        [
            "",
            "Tokens/s",
            "To the fastest stock peer",
            "Of the limit",
            "MFU",
            "Peak GB",
            "To that peer",
        ],
        (
            [
                name,
                spread(rates[name], ",.0f"),
                f"{median[name] / median[fastest]:.2f}",
                f"{median[name] * flops / max(limits):.0%}",
                f"{median[name] * flops / peak:.1%}" if peak else "n/a",
                f"{turns[name][-1]['memory'] / 1e9:.2f}",
                f"{turns[name][-1]['memory'] / turns[fastest][-1]['memory']:.2f}",
            ]
            for name in rates
        ),
    )


def main() -> None:
    on_gpu = DEVICE == "cuda"
    shapes, batch_size, steps = (["gpt_124m"], 16, 20) if on_gpu else (["gpt_40m", "77m"], 4, 1)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes)
    parser.add_argument("--batch_size", type=int, default=batch_size)
    parser.add_argument("--steps", type=int, default=steps, help="a turn")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", default="", help="only the peers whose names begin so")
    parser.add_argument("--mode", choices=["eager", "compiled"], default="", help="only this one")
    args = parser.parse_args()
    for peer in sorted({peer for peer, _ in PEERS if not find_spec(peer)}):
        print(f"{peer} is not installed, and is left out.")
    for shape in args.shapes:
        race(shape, args)


if __name__ == "__main__":
    main()
