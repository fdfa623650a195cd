"""Tens of megabytes of Python source, and a BPE tokenizer trained on it.

    python -m benchmarks.corpus FOLDER

The text is the standard library and some of the packages that `constraints.txt` pins. It is not
shipped: each machine builds it from what it has installed.
"""

import argparse
import json
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PACKAGES = ("torch", "sympy", "numpy", "pandas", "networkx", "matplotlib", "lightning", "datasets")
VOCABULARY = 2048
END_OF_TEXT = "<|endoftext|>"
# Larger files are mostly generated tables, and one of them would be much of a short run.
LARGEST_FILE = 50_000


def sources() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    roots = [library, *(Path(find_spec(name).origin).parent for name in PACKAGES)]
    texts = (
        path.read_text(errors="replace")
        for root in roots
        for path in sorted(root.rglob("*.py"))
        if not {"site-packages", "test", "tests"} & set(path.relative_to(root).parts)
        and 0 < path.stat().st_size <= LARGEST_FILE
    )
    return list(dict.fromkeys(texts))  # a copy of a held-out file would be trained on


def train_tokenizer(texts: list[str], path: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(path))


def build(folder: Path) -> list[str]:
    """Make what the folder lacks, and return the overrides that train on it."""
    corpus, tokenizer = folder / "source.jsonl", folder / "tokenizer.json"
    if not tokenizer.exists():
        folder.mkdir(parents=True, exist_ok=True)
        texts = sources()
        corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        train_tokenizer(texts, tokenizer)
        print(f"{len(texts):,} files, {sum(len(text.encode()) for text in texts) / 1e6:.1f} MB")
    return [
        "datamodule=files",
        f"datamodule.path='{corpus}'",
        f"datamodule.tokenizer='{tokenizer}'",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    print(*build(parser.parse_args().folder))
