"""Finds the command that a command line names. Anything else is training."""

import argparse
import difflib
import re
from importlib import import_module
from typing import Any, NoReturn

import baton
from baton.errors import InputError

# These take a path and flags, because a prompt would not survive Hydra's override grammar.
_FLAG_COMMANDS = {
    "status": "status",
    "generate": "generate",
    "eval": "evaluate",
    "export": "export",
    "retry": "retry",
}
_HYDRA_COMMANDS = ("prepare", "plan", "doctor", "resume")


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        if dashed := [name.replace("_", "-") for name in names if re.match("--.*_", name)]:
            options.update(dest=action.dest, help=argparse.SUPPRESS, required=False)
            super().add_argument(*dashed, **options)
        return action

    def error(self, message: str) -> NoReturn:
        if self.prog == "baton generate" and re.match("unrecognized arguments: [^-]", message):
            message += '. A prompt goes in quotes after its flag: --prompt "TEXT"'
        raise InputError(f"{message} (see `{self.prog} --help`)")


def dispatch(argv: list[str], overview: str) -> None:
    name, commands = argv[0] if argv else "", [*_FLAG_COMMANDS, *_HYDRA_COMMANDS]
    if name == "--version":
        print(f"baton {baton.__version__}")
    elif name in commands:
        _run_command(name, argv[1:])
    elif re.fullmatch("[a-z]+", name):
        guess = difflib.get_close_matches(name, commands, n=1)
        hint = f"Did you mean `baton {guess[0]}`?" if guess else "To train: baton experiment=NAME"
        raise InputError(f"`{name}` is neither a command nor a KEY=VALUE override. {hint}")
    else:
        from baton.launch.compose import run_hydra
        from baton.launch.train import train

        if {"-h", "--help"} & set(argv):
            print(overview)
        run_hydra(train, argv, trains=True)


def _run_command(name: str, argv: list[str]) -> None:
    module = import_module(f"baton.commands.{_FLAG_COMMANDS.get(name, name)}")
    parser = _Parser(
        prog=f"baton {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    if name in _FLAG_COMMANDS:
        module.run(parser.parse_args(argv))
        return
    from baton.launch.compose import run_hydra

    parser.usage = f"baton {name} {'RUN ' * (name == 'resume')}[OVERRIDES...]"
    args, overrides = parser.parse_known_args(argv)
    if name == "resume":
        module.resume(overrides)
    elif name == "doctor":
        module.doctor(args, overrides)
    elif name == "plan":
        run_hydra(lambda config: module.plan(config, args), overrides, trains=False)
    else:
        run_hydra(module.prepare, overrides, trains=False)
