"""Reading a command's flags into its dataclass, and the flags that several commands share."""

from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from baton.errors import InputError

_MODEL = "a run directory, a checkpoint, a link to one, a Hugging Face folder or a Hub id"
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL)]
Models = Annotated[list[str], Argument(metavar="MODEL", help=f"each {_MODEL}")]
Dtype = Annotated[Literal["float32", "bfloat16"], Option(help="of the weights")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto is CUDA if present")]
TrustCode = Annotated[
    bool, Option("--trust_code", help="build the classes that the checkpoint's config names")
]
Overrides = Annotated[
    list[str],
    Argument(
        metavar="OVERRIDES",
        default_factory=list,
        show_default=False,
        help="KEY=VALUE, and Hydra's own flags",
    ),
]


def parse(command: str, flags: type[Any], about: str, argv: list[str]) -> Any:
    """An instance of `flags`. If that has `overrides`, they take every word that is left."""
    for_hydra = "overrides" in flags.__annotations__
    settings = {
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "ignore_unknown_options": for_hydra,
        # Typer would find an -h among the letters of Hydra's -cd=/home.
        "help_option_names": ["--help"] if for_hydra and "-h" not in argv else ["-h", "--help"],
    }
    unwrapped = "\b\n" + about.replace("\n\n", "\n\n\b\n")  # so that examples keep their lines
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(help=unwrapped, context_settings=settings)(flags)
    try:
        parsed = typer.main.get_command(app)(argv, f"baton {command}", standalone_mode=False)
    except typer.TyperException as error:
        message = error.format_message().removesuffix(".")
        if command == "generate" and "extra argument" in message:
            message += '. A prompt goes in quotes after its flag: --prompt "TEXT"'
        raise InputError(f"{message} (see `baton {command} --help`)") from None
    if isinstance(parsed, int):  # it has shown the help
        raise SystemExit(parsed)
    return parsed


def require_positive(args: object, *flags: str) -> None:
    for flag in flags:
        value = getattr(args, flag)
        if value is not None and value < 1:
            raise InputError(f"--{flag} must be 1 or more, not {value}.")
