"""A callback that does harm at an exact point of a run, once."""

import ctypes
import os
import signal
import time
from fractions import Fraction
from pathlib import Path

from lightning.pytorch import Callback

from baton.engine import signals


class OddState(Callback):
    def __init__(self, kind):
        self.kind = kind

    def state_dict(self):
        return {"value": Fraction(1, 3) if self.kind == "odd" else lambda: 0}


class Fault(Callback):
    """Each action is `hook@step@what[@rank or node]`, and `step` counts from 1.

    `what` is a signal's name, `raise`, `cublas` (its error), `exhaust` (memory), `hang`, `freeze`
    (the interpreter), `fork`, `slow`, `nan`, `should_stop`, or `gate`: wait for a signal, or for a
    file named `open_<step>` in the run. A `*` after it repeats the action in every attempt.
    """

    def __init__(self, actions):
        self.actions = [[*action.split("@"), "any"][:4] for action in actions]

    def _act(self, hook, trainer, step):
        run = Path(trainer.default_root_dir)
        here = ("any", str(trainer.global_rank), os.environ.get("SLURMD_NODENAME"))
        for when, at, what, rank in self.actions:
            if (when, int(at)) != (hook, step) or rank not in here:
                continue
            done = run / f".fault_{when}_{at}_{what}_{trainer.global_rank}"
            if done.exists() and not what.endswith("*"):
                continue
            done.touch()
            what = what.rstrip("*")
            if what == "raise":
                raise ValueError(f"planted at step {step}")
            if what == "cublas":
                raise RuntimeError(f"CUDA error: CUBLAS_STATUS_EXECUTION_FAILED at {id(self):#x}")
            if what == "exhaust":
                raise MemoryError
            if what in ("hang", "slow"):
                time.sleep(3600 if what == "hang" else 1)
            elif what == "freeze":
                signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
                list(map(ctypes.PyDLL(None).sleep, [3600] * 9))  # a signal ends one sleep
            elif what == "fork":
                if not (child := os.fork()):
                    os.closerange(0, 3)
                    time.sleep(3600)
                (run / "child").write_text(str(child))
            elif what == "gate":
                while not ((run / f"open_{step}").exists() or signals.received()):
                    time.sleep(0.05)
            elif what == "should_stop":
                trainer.should_stop = True
            elif what == "nan":
                next(trainer.lightning_module.parameters()).grad.mul_(float("nan"))
            else:
                os.kill(os.getpid(), signal.Signals[what])

    def on_fit_start(self, trainer, module):
        self._act("start", trainer, 0)

    def on_before_backward(self, trainer, module, loss):
        self._act("backward", trainer, trainer.global_step + 1)

    def on_after_backward(self, trainer, module):
        self._act("gradients", trainer, trainer.global_step + 1)

    def on_validation_start(self, trainer, module):
        self._act("validation", trainer, trainer.global_step)

    def on_validation_end(self, trainer, module):
        self._act("validated", trainer, trainer.global_step)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        self._act("save", trainer, trainer.global_step)
