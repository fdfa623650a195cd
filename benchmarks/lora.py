"""Compare LoRA on chats with TRL's `SFTTrainer` and `peft`: `python -m benchmarks.lora`.

The contenders take turns, each in a new process, on SmolLM2-135M-Instruct in fp32 on the CPU. All
adapt every linear layer of the blocks with rank 16, score only the replies, and take about 1,024
tokens a step. The first step is not timed. The peak memory is that of the whole process.

The chats are generated, with 100 to 500 tokens. Two thirds of each are its reply, so that a few
steps have the same share of scored tokens whichever chats they get.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.common import ENVIRONMENT, print_table, spread, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 512
TEMPLATE_TOKENS = 30  # the default system message, and the roles
RESULT = "steps.json"

# Baton's overrides, or TRL's arguments with the rows of a pass and the passes of a step.
# The first two run by default. TRL's loss is always its chunked one, so that has no variants.
CONTENDERS: dict[str, list[str] | dict[str, Any]] = {
    "baton": ["datamodule.micro_batch_size=1"],
    "trl-one-chat": {"rows": 1, "passes": 4},  # no padding, and no mask
    "trl-packed": {"packing": True, "rows": 1, "passes": 2},
    "baton-two-rows": [],
    "baton-recomputing": ["datamodule.micro_batch_size=1", "trainer.activation_checkpointing=true"],
    "trl-packed-two-rows": {"packing": True, "rows": 2, "passes": 1},
    "trl-padded": {"rows": 4, "passes": 1},
    "trl-padding-free": {"padding_free": True, "rows": 4, "passes": 1},
    "trl-recomputing": {"rows": 1, "passes": 4, "gradient_checkpointing": True},
}


def write_chats(path: Path, count: int) -> None:
    from tokenizers import Tokenizer

    from baton.models.hf.files import ModelFiles

    files = ModelFiles(MODEL)
    files.weights()  # now, since the contenders run offline
    files.optional("tokenizer_config.json")
    tokenizer = Tokenizer.from_file(str(files.optional("tokenizer.json")))
    ids = tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids
    rng = random.Random(0)

    def message(role: str, tokens: int) -> dict[str, str]:
        start = rng.randrange(len(ids) - tokens)
        return {"role": role, "content": tokenizer.decode(ids[start : start + tokens]).strip()}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            third = round(34 * 4.9 ** rng.random())  # short chats are the most common
            turns = [message("user", third - TEMPLATE_TOKENS), message("assistant", 2 * third)]
            file.write(json.dumps({"messages": turns}) + "\n")


class Meter:
    """Writes, for the end of each step, the tokens scored so far, the clocks and the memory."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / RESULT
        self._steps: list[dict[str, float]] = []
        self.scored = 0

    def end_step(self) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        clocks = {"wall": time.perf_counter(), "processor": time.process_time()}
        self._steps.append({"scored": self.scored, "peak": peak, **clocks})
        self._file.write_text(json.dumps(self._steps))


def baton_meter(folder: str) -> Any:
    """Lightning is imported only here, so that TRL's memory does not include it."""
    from lightning.pytorch import Callback

    meter = Meter(Path(folder))

    class Measure(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
            meter.scored += int((batch.targets != -100).sum())
            meter.end_step()

    return Measure()


def train_with_trl(chats: str, folder: str, steps: int, settings: dict[str, Any]) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    meter = Meter(Path(folder))

    class Counting(SFTTrainer):
        def training_step(self, model, inputs, *args):
            meter.scored += int((inputs["labels"][:, 1:] != -100).sum())
            return super().training_step(model, inputs, *args)

    class Measure(TrainerCallback):
        def on_step_end(self, *args, **kwargs) -> None:
            meter.end_step()

    arguments = {
        "per_device_train_batch_size": settings.pop("rows"),
        "gradient_accumulation_steps": settings.pop("passes"),
        "gradient_checkpointing": False,
        "assistant_only_loss": True,
        "max_length": SEQ_LEN,
        "max_steps": steps,
        "model_init_kwargs": {"dtype": "float32"},
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    records = [json.loads(line) for line in Path(chats).read_text("utf-8").splitlines()]
    Counting(
        MODEL,
        SFTConfig(folder, **arguments | settings),
        train_dataset=Dataset.from_list(records),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        callbacks=[Measure()],
    ).train()


def measure(name: str, chats: Path, folder: Path, steps: int) -> tuple[float, float, float]:
    """Return scored tokens a second, by the clock and by processor time, and the peak in GB."""
    folder.mkdir()
    settings = CONTENDERS[name]
    variables = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    if isinstance(settings, list):
        overrides = ["experiment=chat", "adapter=lora", f"datamodule.path={chats}", "logger=none"]
        overrides += [f"datamodule.seq_len={SEQ_LEN}", "datamodule.batch_size=2"]
        overrides += [f"trainer.max_steps={steps}", "trainer.sample_tokens=0"]
        overrides += [f"datamodule.val_tokens={SEQ_LEN}", "+trainer.limit_val_batches=0"]
        overrides.append(
            f"+callbacks.meter={{_target_:benchmarks.lora.baton_meter,folder:{folder}}}"
        )
        train(folder / "run", *overrides, *settings, **variables)
    else:
        call = f"train_with_trl({str(chats)!r}, {str(folder)!r}, {steps}, {settings})"
        command = [sys.executable, "-c", f"from benchmarks.lora import train_with_trl; {call}"]
        done = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
    first, *_, last = json.loads((folder / RESULT).read_text())
    scored = last["scored"] - first["scored"]
    wall, processor = (scored / (last[clock] - first[clock]) for clock in ("wall", "processor"))
    print(f"{name}: {scored} scored tokens, {wall:.1f} a second", file=sys.stderr)
    return wall, processor, last["peak"] / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:2])
    arguments = parser.parse_args()
    ENVIRONMENT.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))

    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in arguments.only}
    with tempfile.TemporaryDirectory() as temporary:
        chats = Path(temporary, "chats.jsonl")
        write_chats(chats, 300)
        for turn in range(arguments.turns):
            for name, figures in results.items():
                folder = Path(temporary, f"{name}-{turn}")
                figures.append(measure(name, chats, folder, arguments.steps))
    title = f"{ENVIRONMENT['OMP_NUM_THREADS']} thread(s)"
    print_table(
        [title, "Scored tokens/s", "By processor time", "Peak memory, GB"],
        [[name, *map(spread, zip(*figures, strict=True))] for name, figures in results.items()],
    )


if __name__ == "__main__":
    main()
