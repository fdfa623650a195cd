"""Writes how long each step's passes and update took, and the gap until the next."""

import json
import time
from pathlib import Path

from lightning.pytorch import Callback


class Stopwatch(Callback):
    def on_train_start(self, trainer, module) -> None:
        self.spans, optimizer_step = [], module.optimizer_step

        def timed(*args):
            began = time.perf_counter()
            optimizer_step(*args)
            self.spans.append((began, time.perf_counter()))

        module.optimizer_step = timed

    def on_train_end(self, trainer, module) -> None:
        steps = [
            {"inside": ended - began, "after": following[0] - ended}
            for (began, ended), following in zip(self.spans, self.spans[1:], strict=False)
        ]
        Path(trainer.default_root_dir, "stopwatch.json").write_text(json.dumps(steps))
