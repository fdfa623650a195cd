"""Small tasks of each kind, over made-up rows."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.support import events, rows

ROWS = [
    {
        "question": f"Entry {n}:" + " 1" * (n % 5) + " " * (n % 2),
        "choices": [str(n), str(n * 7 % 10), f"{n} {2 * n}", "é" * (1 + n % 3)],
        "label": n % 4,
        "text": f"Entry {n}: " + " ".join(str(n * k % 97) for k in range(5 * n)),
    }
    for n in range(11)
]
# Sums of every answer, which differ if any answer does.
CODE = """
import zlib

def likelihoods(doc, results):
    return {"sum": sum(score for score, _ in results), "greedy": sum(hit for _, hit in results)}

def checksum(doc, results):
    return {"checksum": zlib.crc32(results[0].encode()) % 1000, "length": len(results[0])}
"""
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
ALL = ("choice", "sums", "rolling", "writing")


def metrics(*names):
    listed = [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]
    return {"metric_list": listed}


def write_task(folder, name, function=None, **keys):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path(folder, "rows.jsonl"))}},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "{{question}}",
        **CHOICE,
        **metrics("acc", "acc_norm"),
    }
    text = yaml.safe_dump({key: value for key, value in (task | keys).items() if value is not None})
    path = Path(folder, f"{name}.yaml")
    path.write_text(text + (f"process_results: !function own.{function}\n" if function else ""))
    return path


def write_tasks(folder):
    """`ALL`, and the group `both`."""
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (folder / "own.py").write_text(CODE)
    plain = {"doc_to_choice": None, "doc_to_target": "{{text}}"}
    write_task(folder, "choice")
    write_task(folder, "other_choice", doc_to_text="")
    write_task(folder, "sums", "likelihoods", **metrics("sum", "greedy"))
    rolling = {"output_type": "loglikelihood_rolling", "metric_list": [{"metric": "bits_per_byte"}]}
    write_task(folder, "rolling", **plain, **rolling, doc_to_text="", num_fewshot=0)
    decoding = {"until": ["  ", "7", "e"], "max_gen_toks": 9}
    writing = {"output_type": "generate_until", "generation_kwargs": decoding}
    write_task(folder, "writing", "checksum", **plain, **writing, **metrics("checksum", "length"))
    group = {"group": "both", "task": ["choice", "other_choice"]}
    group["aggregate_metric_list"] = [{"metric": "acc"}]
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def parquet(table):
    pq.write_table(pa.Table.from_pylist(table), sink := io.BytesIO())
    return sink.getvalue()


def scoring(folder, names=ALL, every=5):
    """Overrides for the callback."""
    keys = {"tasks": f"[{','.join(names)}]", "include_path": folder, "every_n_steps": every}
    return ["callbacks=tasks", *(f"callbacks.tasks.{key}={value}" for key, value in keys.items())]


def numbers(results):
    """Of lm-eval's results, by the names that the callback gives them."""
    return {
        f"tasks/{task}/{key.removesuffix(',none')}": value
        for task, values in results.items()
        for key, value in values.items()
        if "," in key and not isinstance(value, str)
    }


def evaluated(baton, *argv):
    result = baton("eval", *argv, "--json")
    assert result.code == 0, result.err
    return numbers(json.loads(result.out)["tasks"])


def logged(run):
    """Each step's scores in `metrics.csv`, having checked that TensorBoard has each once."""
    table = [
        (name, int(row["step"]), float(value))
        for row in rows(run)
        for name, value in row.items()
        if name.startswith("tasks/") and value
    ]
    shown = [(tag, step) for tag, step, _ in events(run) if tag.startswith("tasks/")]
    assert sorted(shown) == sorted(entry[:2] for entry in table) == sorted(set(shown))
    scores = {}
    for name, step, value in table:
        scores.setdefault(step, {})[name] = value
    return scores


def assert_logged_as_evaluated(scores, evaluated, tolerance=1e-5):
    expected = {name: value for name, value in evaluated.items() if "_stderr" not in name}
    assert scores.keys() == expected.keys() != set()
    for name, value in expected.items():
        assert abs(scores[name] - value) <= tolerance * abs(value), (name, scores[name], value)
