"""What tells runs apart besides their settings: their code, data and base, and their callbacks."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import xxhash

from baton.analysis.run_summary import RunSummary
from baton.analysis.validation import corpus_content
from baton.config.identity import flatten, result_values, targets_of
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs import provenance
from baton.runs.code.files import Code
from baton.runs.migrations import unpinned

Column = dict[RunSummary, Any]

# These callbacks are known to leave the weights alone. A user's may do anything.
_WATCHERS = re.compile(r"baton\..*|lightning\..*(Monitor|ProgressBar|Summary|Checkpoint)")


def callback_settings(config: Config) -> dict[str, Any]:
    """Return the keys of the callbacks that do not name the run, since one may still alter it."""
    settings: dict[str, Any] = {}
    for name, node in config.callbacks.items():
        if node and not node.get("changes_result") and not _WATCHERS.fullmatch(node["_target_"]):
            settings |= flatten(node, f"callbacks.{name}")
    # An argument that follows the run's folder or its seed would leave each seed by itself.
    return {
        key: value
        for key, value in settings.items()
        if str(config.run_dir) not in str(value) and not key.endswith("seed")
    }


def content_columns(runs: list[RunSummary]) -> dict[str, Column]:
    """Return a column for the code, and for each model, where the same names hide other content."""
    records = {run: provenance.read(run.run) for run in runs}
    labels = _code_labels(records)
    names: Column = {run: sorted(set(targets_of(run.stages[-1].config)[0])) for run in runs}
    columns = {"code": (names, labels), "data content": _data_labels(runs)}
    for key in {key for record in records.values() for key in record.models}:
        models = {
            run: record.models[key] for run, record in records.items() if key in record.models
        }
        digests = {run: model.digest[:8] for run, model in models.items()}
        paths = {run: result_values(run.stages[-1].config).get(key) for run in models}
        columns[f"{key} content"] = (paths, digests)
    return {
        heading: labels
        for heading, (names, labels) in columns.items()
        if _is_ambiguous(names, labels)
    }


def _data_labels(runs: list[RunSummary]) -> tuple[Column, Column]:
    """Return how each run names its data, and a digest of what it found under those names."""
    names: Column = {}
    labels: Column = {}
    for run in runs:
        stage = run.stages[-1]
        values = result_values(stage.config)
        names[run] = {key: values[key] for key in values if key.startswith("datamodule.")}
        if stage.pin:
            labels[run] = xxhash.xxh32_hexdigest(repr(corpus_content(stage.pin)).encode())
    return names, labels


def _is_ambiguous(names: Column, labels: Column) -> bool:
    labels_by_name = defaultdict(set)
    for run, label in labels.items():
        labels_by_name[repr(names[run])].add(label)
    return any(len(found) > 1 for found in labels_by_name.values())


def _code_labels(records: dict[RunSummary, provenance.Provenance]) -> Column:
    """Label each run's code by its digest, such as `1a2b3c4d, 5e6f7a8b after 200` for an edit."""
    labels: Column = {}
    known: list[Code] = []
    for run, record in records.items():
        with suppress(InputError):  # a run whose code is damaged has no label, and so stands apart
            parts = []
            for version in record.code:
                code = provenance.code_of(run.run, version)
                if code.counted:
                    known.append(code)
                    after = f" after {version.after_step}" if version.after_step else ""
                    parts.append(code.digest + after)
            labels[run] = ", ".join(parts) or None
    for run, record in records.items():
        if not record.code:
            labels[run] = unpinned.label(run.run.path, targets_of(run.stages[-1].config)[0], known)
        labels.setdefault(run, "damaged")
    return labels
