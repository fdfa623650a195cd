"""Tokens a second at batch 1: Baton against `transformers`' generate, on the 39M model.

Both get the same random weights, dtype and prompt, decode greedily, and must give the same tokens
in float32. Baton's time includes `Trainer.predict` and turning the tokens into text.

    python -m benchmarks.generate
"""

import argparse
import statistics
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import torch
import transformers
import yaml

from baton import api
from baton.config.schema import ModelConfig
from baton.data.tokenizer import load_tokenizer
from baton.inference.pretrained import ANY_FAMILY, open_pretrained
from baton.models.gpt import GPT
from baton.models.hf.export import write_gpt
from baton.models.hf.settings import ModelSettings

PROMPT = "The history of the city begins with a small settlement on the northern bank of the river"


def write_random_model(folder: Path) -> None:
    tokenizer = load_tokenizer("openai-community/gpt2")
    shape = yaml.safe_load((files("baton.configs") / "model/gpt_40m.yaml").read_text())
    model = GPT(ModelConfig(**shape, vocab_size=tokenizer.vocab_size))
    write_gpt(folder, model, ModelSettings(1024).stopping_at([tokenizer.eos_id]))
    tokenizer.save(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    args = parser.parse_args()
    dtype = getattr(torch, args.dtype)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder))
        module = api.load(folder, dtype)
        as_transformers = api.load(open_pretrained(folder, into=ANY_FAMILY), dtype)
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    reference.to(args.device)
    prompt = torch.tensor([module.tokenizer.encode(PROMPT)], device=args.device)

    def ours(module: api.GPTModule = module) -> list[int]:
        options = {"max_tokens": args.tokens, "temperature": 0}
        return api.generate(module, PROMPT, accelerator=args.device, **options)[0].tokens

    @torch.inference_mode()
    def theirs() -> list[int]:
        mask = torch.ones_like(prompt)
        text = reference.generate(prompt, attention_mask=mask, max_new_tokens=args.tokens)
        return text[0, prompt.shape[1] :].tolist()

    if (
        not ours() == ours(as_transformers) == theirs() and dtype == torch.float32
    ):  # also the warm-up
        raise SystemExit("They gave different tokens.")
    contenders = {
        "transformers": theirs,
        "Baton": ours,
        "Baton, `model=transformers`": lambda: ours(as_transformers),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.repeats):  # in turns, so that a busy spell slows both
        for name, generate in contenders.items():
            start = time.perf_counter()
            rates[name].append(len(generate()) / (time.perf_counter() - start))

    print(
        f"{args.tokens} tokens, {args.dtype}, {args.device}, {torch.get_num_threads()} threads, "
        f"{args.repeats} runs, torch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    print("| | Median tokens/s | Range | Ratio |\n|---|---|---|---|")
    baseline = statistics.median(rates["transformers"])
    for name, values in rates.items():
        median, spread = statistics.median(values), f"{min(values):.1f} to {max(values):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / baseline:.2f} |")


if __name__ == "__main__":
    main()
