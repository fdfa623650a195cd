"""Score a model on held-out text: loss, perplexity and bits a byte.

baton eval logs/hf_wikitext/default --split test --stride 512
"""

from __future__ import annotations

import json
import sys
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from baton.errors import InputError
from baton.flags import Device, Dtype, Model, TrustCode, require_positive
from baton.hardware.devices import choose_device
from baton.progress import progress

if TYPE_CHECKING:
    from baton.inference.scoring import SummedLoss
    from baton.runs.checkpoints import Checkpoint

# Published models declare contexts of 100,000 tokens and more, which nobody means by default.
PUBLISHED_CONTEXT = 8192


@dataclass
class Flags:
    model: Model
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="a file, folder or glob, or a run whose split to use"),
    ] = None
    split: Annotated[
        Literal["validation", "test"] | None, Option(help="of a run's data (default: validation)")
    ] = None
    source: Annotated[
        str | None, Option(help="one source of a run's mixture (default: all of their text)")
    ] = None
    text_field: Annotated[
        str | None,
        Option("--text_field", help="with --data: the text's field (default: the run's)"),
    ] = None
    encoding: Annotated[
        str | None, Option(help="with --data: the files' encoding (default: UTF-8, or as marked)")
    ] = None
    context: Annotated[int | None, Option(help="tokens in a window (default: the model's)")] = None
    stride: Annotated[int | None, Option(help="tokens between windows (default: context)")] = None
    json: Annotated[
        bool, Option("--json", help="print loss, perplexity, bits_per_byte, tokens, lost_share")
    ] = False
    dtype: Dtype = "float32"
    device: Device = "auto"
    trust_code: TrustCode = False


def run(args: Flags) -> None:
    from baton.inference.pretrained import open_pretrained
    from baton.models.huggingface import UnsupportedModel
    from baton.models.pretrained_files import ModelFiles

    require_positive(args, "context", "stride")
    if args.context:
        choose_stride(args, args.context)
    try:
        pretrained = open_pretrained(args.model, trust_code=args.trust_code)
    except UnsupportedModel:
        pretrained = None
    if pretrained:
        pretrained.require_trust()
    checkpoint = pretrained.checkpoint if pretrained else None
    documents = read_documents(args, checkpoint)

    import torch

    from baton.data.tokenizer import NOTABLE_LOSS
    from baton.inference.scoring import excerpts, score
    from baton.models.network import summed_loss

    device, dtype = torch.device(choose_device(args.device)), getattr(torch, args.dtype)
    model: SummedLoss
    try:
        if pretrained:
            tokenizer, own_context = pretrained.load_tokenizer(), pretrained.context
            model = partial(summed_loss, pretrained.load(dtype).to(device))
    except UnsupportedModel:  # only its weights showed it
        pretrained = None
    if not pretrained:
        from baton.data.tokenizer import load_tokenizer
        from baton.inference.baseline import Baseline

        name = ModelFiles(args.model).name
        model = baseline = Baseline(name, device, dtype)
        tokenizer = load_tokenizer(name)
        own_context = baseline.context or args.context or PUBLISHED_CONTEXT
        if tokenizer.vocab_size > baseline.vocab_size:
            raise InputError(f"The tokenizer of {name} has more tokens than the model.")

    context = args.context or (own_context if checkpoint else min(own_context, PUBLISHED_CONTEXT))
    if context > own_context:
        excess = f"--context {context} is more than the model's {own_context}"
        if (
            not pretrained or pretrained.model_config.node
        ):  # it may have no position beyond; RoPE has
            raise InputError(f"{excess}.")
        print(f"{excess}: expect a higher loss.", file=sys.stderr)
    stride = choose_stride(args, context)
    with progress("Scoring", sum(len(text.encode()) for text in documents), "bytes") as advance:
        result = score(
            model,
            tokenizer.encode,
            documents,
            context=context,
            stride=stride,
            device=device,
            advance=advance,
        )
    lost = tokenizer.lost_share(excerpts(documents))
    if lost >= NOTABLE_LOSS:
        print(
            f"warning: The tokenizer loses {lost:.1%} of this text, and what is lost is not "
            "scored: bits a byte are too low to compare with another model's.",
            file=sys.stderr,
        )
    if args.json:
        print(json.dumps(asdict(result) | {"lost_share": lost}))
        return
    print(f"loss         {result.loss:.5f} nats a token")
    print(f"perplexity   {result.perplexity:.3f}")
    print(f"bits a byte  {result.bits_per_byte:.5f}")
    if lost >= NOTABLE_LOSS:
        print(f"text lost    {lost:.1%} (so bits a byte are too low)")
    print(f"tokens       {result.tokens:,} (context {context:,}, stride {stride:,})")


def choose_stride(args: Flags, context: int) -> int:
    stride: int = args.stride or context
    if stride > context:
        raise InputError(
            f"--stride {stride} is more than the context, {context}: text would be skipped."
        )
    return stride


def read_documents(args: Flags, checkpoint: Checkpoint | None) -> list[str]:
    from baton.config.schema import DataConfig
    from baton.data.documents import documents, documents_at, source_documents
    from baton.data.tokenizer import load_tokenizer
    from baton.runs.checkpoints import find_checkpoint
    from baton.runs.stored_config import config_of

    if args.data == "":
        raise InputError("--data is empty.")
    run = find_checkpoint(Path(args.data).expanduser()) if args.data else checkpoint
    if run:
        if args.text_field or args.encoding:
            raise InputError("--text_field and --encoding describe the files given with --data.")
        tokenizer = load_tokenizer(str(run.tokenizer_dir))
        split = args.split or "validation"
        if (data := config_of(run).datamodule).node:
            raise InputError("The run had a datamodule of its own. Name text with --data PATH.")
        if args.source is None:
            return list(documents(data, tokenizer, run.pin(), split))
        if args.source not in data.mixture:
            known = ", ".join(data.mixture) or "none"
            raise InputError(f"--source {args.source} is not one of the run's sources: {known}.")
        return list(source_documents(data, tokenizer, run.pin(), split, args.source))
    if not args.data:
        raise InputError(f"{args.model} is not a run, so it has no data of its own: give --data.")
    if args.split or args.source:
        flag = "--split" if args.split else "--source"
        raise InputError(f"{flag} chooses among a run's data, and {args.data} is not a run.")
    own = config_of(checkpoint).datamodule if checkpoint else DataConfig()
    text_field = args.text_field or own.text_field
    files = DataConfig(source="files", text_field=text_field, encoding=args.encoding)
    return list(documents_at(args.data, files))
