"""When losses cannot be compared."""

import pytest

from tests.analysis.sweeps import make, pin

WARNING = "validated on different text or tokenizers"
HELD_OUT, OWN_SPLIT = pin(train="x"), pin(train="x", validation="v")
HUB = pin() | {"revision": "abc", "hub": {"train": [["t", 1]], "validation": [["v", 1]]}}


def mixture(web, **more):
    sources = {"web": {"source": "files", "weight": web}, "code": {"source": "files"}}
    data = pin() | {"sources": {"web": HELD_OUT, "code": pin(train="c")}}
    return {"datamodule.source": "mixture", "datamodule.mixture": sources, **more}, data


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (({}, HELD_OUT), ({"optimizer.lr": 1, "datamodule.batch_size": 2}, HELD_OUT), None),
        (({}, HELD_OUT), ({}, None), None),
        (({}, HELD_OUT), ({"datamodule.tokenizer": "/its/copy"}, HELD_OUT), None),
        (({}, OWN_SPLIT), ({"datamodule.path": "/b"}, pin(train="y", validation="v")), None),
        (({}, OWN_SPLIT), ({}, pin(train="x", validation="edited")), "the validation text"),
        (({}, HELD_OUT), ({}, pin(train="y")), "the validation text"),
        (({}, HELD_OUT), ({}, HELD_OUT | {"version": 1}), "the validation text"),
        (({}, HUB), ({}, HUB | {"revision": "def"}), "the validation text"),
        (({}, HUB), ({"datamodule.text_field": "title"}, HUB), "the validation text"),
        (({}, None), ({"datamodule.path": "other"}, None), "the validation text"),
        (({}, HELD_OUT), ({}, pin("gpt2", train="x")), "the tokenizer"),
        (({}, HELD_OUT), ({"datamodule.val_tokens": 9}, HELD_OUT), "datamodule.val_tokens"),
        (({}, HELD_OUT), ({"datamodule.seq_len": 9}, HELD_OUT), "datamodule.seq_len"),
        (mixture(1), mixture(3), "the mixture's first weights"),
        (
            mixture(1),
            mixture(1, **{"datamodule.phases": [{"from_step": 2, "weights": {"web": 1}}]}),
            None,
        ),
    ],
)
def test_the_warning_names_what_differs(baton, workdir, first, second, named):
    for seed, (settings, data) in enumerate((first, second)):
        make(f"run{seed}", 1, settings, seed=seed, data=data)
    result = baton("compare")
    assert result.code == 0 and (WARNING in result.err) == (" text\n" in result.out) == bool(named)
    assert not named or f"differ in: {named}.\n  A: logs/run0\n  B: logs/run1" in result.err


def test_one_sources_loss_does_not_depend_on_the_weights(baton, workdir):
    for weight in (1, 3):
        settings, data = mixture(weight)
        make(f"{weight}", 1, settings, data=data, columns={"val/loss/web": 2})
    assert WARNING not in baton("compare", "--metric", "val/loss/web").err
