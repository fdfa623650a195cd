"""`trainer.profile=true`: a trace of three steps, after two that warm up."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from torch import profiler

log = logging.getLogger(__name__)


class Trace(Callback):
    """Profiles steps 3 to 5 of an attempt, and writes a Chrome trace to `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._profile = profiler.profile(
            schedule=profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
            on_trace_ready=self._write,
        )

    def on_train_start(self, *args: Any) -> None:
        self._profile.start()

    def on_train_batch_end(self, *args: Any) -> None:
        self._profile.step()

    def on_train_end(self, *args: Any) -> None:
        if self._profile.profiler:
            self._profile.stop()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()

    def _write(self, profile: profiler.profile) -> None:
        self._path.parent.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(self._path))
        log.info("Wrote a trace, which ui.perfetto.dev opens: %s", self._path)
