"""Generated preference pairs in each layout, and reading them back from a batch."""

import random

import torch

from baton.models.mask import falls_back
from tests.data.chats import write_records

WORDS = ["heron", "weir", "stone,", "café", "three", "is", "the"]


def said(role, content):
    return {"role": role, "content": content}


def make_pairs(count, seed=0):
    """Each is (prompt, chosen, rejected), of mixed lengths. A prompt begins with its number."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [(f"#{n}# {words(3)}?", f"yes {words(4)}", f"no {words(4)}") for n in range(count)]


def as_text(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}


def as_whole_texts(prompt, chosen, rejected):
    return {"chosen": f"{prompt} {chosen}", "rejected": f"{prompt} {rejected}"}


def as_messages(prompt, chosen, rejected):
    replies = {"chosen": [said("assistant", chosen)], "rejected": [said("assistant", rejected)]}
    return {"prompt": [said("user", prompt)], **replies}


def as_whole_conversations(*pair):
    record = as_messages(*pair)
    return {name: record["prompt"] + record[name] for name in ("chosen", "rejected")}


def write_pairs(path, pairs, layout=as_messages):
    return write_records(path, [layout(*pair) for pair in pairs])


def replies_in(batch):
    """Yield each pair's two sides as (the ids that its reply follows, the ids that are scored)."""
    all_stretches = falls_back(batch.positions).cumsum(1)
    for row, stretches in enumerate(all_stretches):
        inputs, targets, positions = batch.inputs[row], batch.targets[row], batch.positions[row]
        for first in range(0, int(stretches[-1]), 2):
            chosen, rejected = stretches == first, stretches == first + 1
            shared = int(positions[rejected][0])
            assert torch.equal(positions[rejected], shared + torch.arange(int(rejected.sum())))
            assert (targets[chosen][:shared] == -100).all()
            prompts = [inputs[chosen][: shared + 1].tolist()]
            prompts.append([*inputs[chosen][:shared].tolist(), int(inputs[rejected][0])])
            scored = [targets[side & (targets != -100)].tolist() for side in (chosen, rejected)]
            yield tuple(zip(prompts, scored, strict=True))
