"""A comparison as a table, as JSON and as CSV."""

import csv
import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from baton.analysis.groups import COSTS, SeedGroup, changed_keys
from baton.analysis.labels import assignments, plain, short_names

_FIGURES = ["mean", "std", "runs", "params", "tokens", "FLOPs", "dev h", "text"]
_FORMULA_STARTS = ("=", "+", "-", "@")


def show_table(groups: list[SeedGroup], metric: str, highest_first: bool) -> None:
    """The settings are columns if they fit, and otherwise a line above each row."""
    width, keys = shutil.get_terminal_size().columns, changed_keys(groups)
    has_texts = len({letter for group in groups for letter in group.validations}) > 1
    figures = [row if has_texts else row[:-1] for row in (_FIGURES, *map(_figures, groups))]
    values = [[_cell(group.changes.get(key)) for key in keys] for group in groups]
    for names in (keys, short_names(keys).values()):
        settings = [[*map(plain, names)], *values]
        lines = _aligned([a + b for a, b in zip(settings, figures, strict=True)], len(keys))
        if fits := max(map(len, lines)) <= width:
            break
    header, *rows = lines if fits else [f"  {line}" for line in _aligned(figures, 0)]
    print(f"Last {plain(metric)}, {'highest' if highest_first else 'lowest'} first\n{header}")
    for group, row in zip(groups, rows, strict=True):
        if not fits:
            typed = {key: key.replace("._target_", "") for key in keys}
            _wrap(" ".join(assignments(group.changes, typed)) or "baseline", width)
        print(row)
        for remark in _remarks(group):
            _wrap(plain(f"  ! {remark}"), width)
    members = [member for group in groups for member in group.members]
    total = sum(member.device_hours for member in members)
    _wrap(f"Costs are means for one run. All the runs took {total:.3g} device hours.", width)
    if any(member.stages[1:] for member in members):
        _wrap("A branch's tokens and FLOPs include its parent's; its hours do not.", width)


def show_json(groups: list[SeedGroup], metric: str) -> None:
    text = json.dumps([_summary(group, metric) for group in groups], default=str)
    # JSON has no word for a setting that is infinite.
    print(json.dumps(json.loads(text, parse_constant=str), indent=1))


def show_csv(groups: list[SeedGroup], metric: str) -> None:
    keys = changed_keys(groups)
    names = ["metric", "mean", "std", "averaged", *COSTS, "validation", "runs", "remarks"]
    rows: list[list[Any]] = [keys + names]
    for group in groups:
        summary = _summary(group, metric) | {
            "validation": " ".join(group.validations),
            "runs": " ".join(str(member.run) for member in group.members),
            "remarks": " | ".join(_remarks(group)),
        }
        rows.append([*map(group.changes.get, keys), *map(summary.get, names)])
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([*map(_inert, row)] for row in rows)


def _inert(value: Any) -> Any:
    """A spreadsheet takes a cell that begins with an apostrophe for text."""
    if value is None or type(value) in (int, float):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _summary(group: SeedGroup, metric: str) -> dict[str, Any]:
    return {
        "changes": group.changes,
        "runs": [str(member.run.path) for member in group.members],
        "metric": metric,
        "mean": group.mean_of("value"),
        "std": group.std,
        "averaged": len(group.averaged),
        **{name: group.mean_of(name) for name in COSTS},
        "validation": group.validations,
        "details": [
            {
                "run_dir": str(member.run.path),
                **{name: getattr(member, name) for name in ("seed", "state", "step", *COSTS)},
                "value": member.value if math.isfinite(member.value or 0) else None,
                "left_out": member.left_out or None,
                "validation": member.validation or None,
            }
            for member in group.members
        ],
    }


def _remarks(group: SeedGroup) -> Iterator[str]:
    furthest = max((member.step or 0 for member in group.averaged), default=0)
    for member in group.members:
        fate = member.left_out and f"not averaged: {member.left_out}"
        if not fate and member.step != furthest:  # such as one that stopped early
            fate = "averaged, though it ends sooner"
        if fate and member.value is not None:
            fate += f"; {_value(member.value)} at step {member.step}"
        if remark := "; ".join(filter(None, [member.remark.removesuffix("."), fate])):
            yield f"{member.run}: {remark}"


def _figures(group: SeedGroup) -> list[str]:
    parameters, tokens, flops, hours = map(group.mean_of, COSTS)
    count = len(group.averaged)
    return [
        _value(group.mean_of("value")),
        _value(group.std),
        f"{count}/{len(group.members)}",
        _count(parameters),
        _count(tokens),
        f"{flops:.1e}".replace("+", "") if flops else "-",
        "-" if hours is None else f"{hours:,.{0 if hours >= 100 else 1 if hours >= 1 else 3}f}",
        ",".join(group.validations) or "-",
    ]


def _value(value: float | None) -> str:
    if value is None:
        return "-"
    is_plain = value == 0 or 1e-3 <= abs(value) < 1e3
    return format(value, ".4f" if is_plain else ",.0f" if 1 < abs(value) < 1e9 else ".1e")


def _count(count: float | None) -> str:
    if not count:
        return "-"
    count = float(f"{count:.3g}")
    power = min(4, int(math.log10(abs(count)) // 3))
    return f"{count / 1000**power:g}{' kMBT'[power]}".strip()


def _cell(value: Any) -> str:
    return "-" if value is None else plain(value)


def _aligned(table: list[list[str]], words: int) -> list[str]:
    """The first `words` columns go to the left, and the figures after them to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    styles = [f"{'<' if at < words else '>'}{width}" for at, width in enumerate(widths)]
    return ["  ".join(map(format, row, styles)) for row in table]


def _wrap(text: str, width: int) -> None:
    """A path or a setting stays whole, so that it can be copied."""
    whole: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    print(textwrap.fill(text, width, subsequent_indent="    ", **whole))
