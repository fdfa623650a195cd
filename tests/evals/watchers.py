"""Callbacks that act in the middle of an evaluation."""

import os
import signal
import time
from pathlib import Path

from lightning.pytorch import Callback

from baton.engine import signals


class Saboteur(Callback):
    """At the `nth` pass without gradients after `step`.

    `what` is a signal's name, `wait` for a signal, or `slow` for each pass up to that one.
    """

    cache_attributes = ("passes",)

    def __init__(self, step, what, nth, rank, validating):
        self.step, self.what, self.nth, self.rank = step, what, nth, rank
        self.validating, self.passes = validating, 0

    def on_fit_start(self, trainer, module):
        mark = Path(trainer.default_root_dir, f".sabotaged_{self.step}_{self.what}")

        def act(block, inputs):
            now = trainer.progress.step, trainer.validating
            if block.training or now != (self.step, self.validating):
                return
            self.passes += 1
            if self.what == "slow":
                time.sleep(0.5 * (self.passes <= self.nth))
            elif (self.passes, trainer.global_rank) == (self.nth, self.rank) and not mark.exists():
                mark.touch()
                if self.what != "wait":
                    os.kill(os.getpid(), signal.Signals[self.what])
                while not signals.received():
                    time.sleep(0.05)

        module.model.blocks[-1].register_forward_pre_hook(act)


class PassLog(Callback):
    """Writes the tokens of each pass of an evaluation to `passes_<rank>`."""

    def on_fit_start(self, trainer, module):
        def note(block, inputs):
            if not (block.training or trainer.validating):
                with Path(trainer.default_root_dir, f"passes_{trainer.global_rank}").open(
                    "a"
                ) as log:
                    print(inputs[0].shape[:2].numel(), file=log)

        module.model.blocks[0].register_forward_hook(lambda block, inputs, _: note(block, inputs))


PASS_LOG = f"+callbacks.log._target_={__name__}.PassLog"


def sabotage(step, what, nth=4, rank=0, validating=False):
    keys = f"_target_:{__name__}.Saboteur,step:{step},what:{what},nth:{nth},rank:{rank}"
    return f"+callbacks.{what}={{{keys},validating:{validating}}}"
