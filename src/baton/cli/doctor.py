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
    def examine_and_report(config: Config) -> None:
        checks = examine(config, launcher_settings(), timed=not args.quick)
        if args.json:
            print(json.dumps([asdict(check) for check in checks], indent=1))
        else:
            print(report(checks, args.overrides))
        if not all(check.ok for check in checks):
            raise Reported(1)

    # The doctor submits its jobs itself, so Hydra must make no sweep, and no folder for one.
    overrides = [word for word in args.overrides if word not in ("-m", "--multirun")]
    try:
        run_hydra(examine_and_report, [*overrides, "hydra.mode=RUN"], trains=False)
    except InputError as error:
        # Hydra answers `seed=1,2` by advising --multirun, which would not help here.
        if not str(error).startswith("Ambiguous value"):
            raise
        raise InputError(
            f"{str(error).splitlines()[0]}. The doctor checks one run: give one value, or quote "
            "one with commas twice: \"key='a,b'\"."
        ) from None
