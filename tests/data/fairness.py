"""Corpora whose every character says where it is from, and how far a stretch is from fair."""

import json
from itertools import takewhile

import numpy as np

from tests.data.corpora import opened, write
from tests.hub_stand_in import parquet_bytes

TOPICS = 20


def topic_texts(topic, megabytes):
    return [chr(65 + topic) * 2000] * round(megabytes * 500)


def save(path, texts):
    if path.suffix == ".bin":
        ids = np.frombuffer("".join(texts).encode(), np.uint8)
        return write(path, ids.astype("<u2").tobytes())
    if path.suffix == ".parquet":
        return write(path, parquet_bytes(texts, 500, use_dictionary=False, compression="none"))
    if path.suffix == ".jsonl":
        lines = {text: json.dumps({"text": text}) + "\n" for text in set(texts)}
        return write(path, "".join(map(lines.get, texts)).encode())
    return write(path, texts)


def topics_in(tokens):
    return np.bincount(np.asarray(tokens).ravel(), minlength=257)[65 : 65 + TOPICS]


def one_epoch(config, **arguments):
    """The tokens of each topic in each batch."""
    with opened(config, **arguments) as module:
        batches = takewhile(lambda batch: not batch.epoch, module.train_dataloader())
        return np.array([topics_in(batch.targets) for batch in batches])


def tenths(counts):
    sums = np.array([part.sum(0) for part in np.array_split(counts, 10)])
    return sums / sums.sum(1, keepdims=True)


def worst_distance(counts, batches=100):
    """The largest total variation between any stretch of that many batches and the whole."""
    sums = np.cumsum(np.vstack([counts[:1] * 0, counts]), axis=0)
    stretches = sums[batches:] - sums[:-batches]
    shares = stretches / stretches.sum(1, keepdims=True)
    return np.abs(shares - sums[-1] / sums[-1].sum()).sum(1).max() / 2


def validated_topics(config):
    with opened(config) as module:
        return sum(topics_in(targets[targets >= 0]) for _, targets in module.val_dataloader())
