"""Write a model as a Hugging Face folder, with its code if it has classes of yours.

baton export logs/quickstart/default my-model
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from baton.cli.flags import Model, TrustCode, require_positive
from baton.data.tokenizer.settings import SENTENCEPIECE, TEMPLATE
from baton.errors import InputError
from baton.storage.atomic import whole_folder
from baton.storage.paths import refuse_url


@dataclass
class Flags:
    model: Model
    out_dir: Annotated[str, Argument(metavar="OUT_DIR", help="a new or empty folder")]
    overwrite: Annotated[bool, Option("--overwrite", help="replace an earlier export")] = False
    context: Annotated[int | None, Option(help="to declare (default: its own)")] = None
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="of the weights (default: as stored)")
    ] = None
    trust_code: TrustCode = False


def run(args: Flags) -> None:
    from baton.inference.pretrained import open_pretrained

    require_positive(args, "context")
    refuse_url(args.out_dir, "OUT_DIR")
    target = check_target(Path(args.out_dir), args.overwrite)
    pretrained = open_pretrained(args.model, trust_code=args.trust_code)
    if args.context and pretrained.model_config.node:
        raise InputError("--context is for Baton's GPT. This model keeps its own config's.")

    pretrained.require_trust()

    import torch

    from baton.inference.model_card import model_card
    from baton.models.hf.files import ModelFiles

    with (
        pretrained.importing_its_code,
        whole_folder(target, args.overwrite, optional=[TEMPLATE, SENTENCEPIECE]) as folder,
    ):
        tokenizer = pretrained.load_tokenizer()
        network = pretrained.load(getattr(torch, args.dtype or "float32"))
        settings = pretrained.settings(tokenizer)
        if args.context:
            settings = settings.with_context(args.context)
            tokenizer = tokenizer.with_room_for(args.context)
        untouched = []
        if isinstance(pretrained.source, ModelFiles) and not args.dtype:
            untouched = pretrained.source.weights()
        family = network.export(folder, settings, untouched)
        tokenizer.save(folder)
        parameters = network.size().parameters
        card = model_card(target.name, family, parameters, pretrained, tokenizer, settings)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
    print(args.out_dir)


def check_target(path: Path, overwrite: bool) -> Path:
    """Return the folder's full path, unless writing there could lose a user's files."""
    try:
        target = path.expanduser().resolve()
        held = [entry.name for entry in target.iterdir()] if target.exists() else []
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} cannot be used as a folder: {error}") from error
    if target == Path.cwd():
        raise InputError("OUT_DIR is the working directory. Name a new folder inside it.")
    if held and "config.json" not in held:
        raise InputError(f"{path} is not empty, and is not an earlier export. Choose a new folder.")
    if held and not overwrite:
        raise InputError(f"{path} already holds a model. Choose a new folder, or add --overwrite.")
    return target
