"""Check in a few minutes that training works here, and that a stopped run resumes exactly.

baton doctor experiment=fineweb_124m trainer.devices=4
baton doctor experiment=fineweb_124m trainer.devices=4 hydra/launcher=submitit_slurm

Give it the overrides of the run that you plan. It exits with 1 if a check fails.
"""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Option

from baton.cli.flags import Overrides
from baton.config.schema import Config
from baton.doctor.examination import examine, report
from baton.errors import InputError, Reported
from baton.launch.compose import run_hydra
from baton.launch.resolve import launcher_settings


@dataclass
class Flags:
    overrides: Overrides
    json: Annotated[bool, Option("--json", help="print a list of check, ok and detail")] = False
    quick: Annotated[bool, Option("--quick", help="leave out the runs that only time")] = False


def run(args: Flags) -> None:
    argv = args.overrides

    def examine_and_report(config: Config) -> None:
        checks = examine(config, launcher_settings(), timed=not args.quick)
        print(json.dumps([*map(asdict, checks)], indent=1) if args.json else report(checks, argv))
        if not all(check.ok for check in checks):
            raise Reported(1)

    # It submits its jobs itself, so Hydra is to make no sweep, and no folder for one.
    overrides = [word for word in argv if word not in ("-m", "--multirun")]
    try:
        run_hydra(examine_and_report, [*overrides, "hydra.mode=RUN"], trains=False)
    except InputError as error:
        if not str(error).startswith("Ambiguous value"):  # which advises --multirun
            raise
        raise InputError(
            f"{str(error).splitlines()[0]}. The doctor checks one run: give one value, or quote "
            "one with commas twice: \"key='a,b'\"."
        ) from None
