"""Which runs are one group, what tells groups apart, and which runs count."""

import math
import shutil
from pathlib import Path

import pytest

from baton.runs import lock
from baton.runs.attempts import Attempt, History
from tests.analysis.sweeps import branch, make, pin
from tests.support import ROOT, column

LR = "optimizer.lr"
COOLDOWN = {"branch.cooldown": 1.0, "scheduler.name": "wsd", "scheduler.min_lr_ratio": 0.0}
FILES = {"datamodule.source": "files"}


def changes(groups):
    return [group["changes"] for group in groups]


def test_seeds_are_averaged_and_the_best_group_is_first(compare):
    high = [make(f"a{seed}", loss, {LR: 0.1}, seed=seed) for seed, loss in enumerate((2, 3, 7))]
    make("b", 3.5, {LR: 0.2, "trainer.devices": 2}, world_size=2)
    best, other = compare()
    assert (best["changes"], best["mean"], best["std"]) == ({LR: 0.2}, 3.5, None)
    assert (other["mean"], other["std"]) == (4, pytest.approx(math.sqrt(7)))
    assert other["runs"] == [*map(str, high)]
    matrices, embedding = 8 * (24 + 48), 257 * 8
    assert best["parameters"] == matrices + embedding + 3 * 8
    assert best["flops"] == 400 * 6 * (matrices + embedding + 8 * 10)
    assert (best["tokens"], best["device_hours"], other["device_hours"]) == (400, 1, 0.5)


def test_real_runs_with_a_part_of_the_users_own(baton, compare, trained_run):
    own = ["experiment=debug", "model.mlp=examples.changed_mlp.SquaredReLU", "trainer.max_steps=2"]
    logged = baton(*own, "run_dir=own").err
    stock, changed = compare(trained_run, "own")
    assert stock["mean"] == float(column(trained_run, "val/loss")[-1])
    assert changed["changes"] == {
        "model.mlp._target_": "examples.changed_mlp.SquaredReLU",
        "trainer.max_steps": 2,
    }
    assert f"{changed['parameters']:,} parameters" in logged
    assert changed["parameters"] == stock["parameters"]
    assert changed["flops"] / changed["tokens"] == stock["flops"] / stock["tokens"]
    assert stock["validation"] == changed["validation"]


def test_a_class_hides_the_keys_that_come_with_it_and_an_unknown_size_is_not_guessed(compare):
    make("a", 1)
    make("b", 2, {"model": {"_target_": "my.Net", "width": 1}})
    make("c", 3, {"model": {"_target_": "my.Net", "width": 1, "gate": True}})
    groups = compare()
    assert changes(groups)[2] == {"model._target_": "my.Net", "model.gate": True}
    assert groups[2]["parameters"] is groups[2]["flops"] is None


@pytest.mark.parametrize(
    ("metric", "flags", "best"),
    [
        ("tasks/hellaswag/acc_norm", [], 2),
        ("tasks/lambada/perplexity", [], 1),
        ("val/loss/acc", [], 1),
        ("mfu", [], 2),
        ("images_per_s", [], 2),
        ("mine", [], 1),
        ("mine", ["--best", "max"], 2),
        ("mfu", ["--best", "min"], 1),
    ],
)
def test_which_way_is_best(compare, metric, flags, best):
    make("lacks_it", 0, {LR: 3})
    for value in (1, 2):
        make(f"run{value}", 0, {LR: value}, columns={metric: value})
    groups = compare("--metric", metric, *flags)
    assert [group["mean"] for group in groups] == [best, 3 - best, None]


def test_only_finished_runs_count_and_each_other_is_remarked_on(baton, compare):
    shutil.copytree(make("done", 3), "logs/done_copy")
    make("stopped", 1, seed=1, steps=2, cause="SIGTERM")
    make("failed", 1, seed=2, steps=2, cause="error", message="It broke.\nBadly.")
    make("nan", math.nan, seed=3)
    make("worse_so_far", 0.7, {LR: 2}, cause="SIGTERM")
    with lock.acquire(make("z_live", 0.5, {LR: 1}, steps=3, cause="killed")):
        groups, table = compare(), " ".join(baton("compare").out.split())
    assert [(g["mean"], g["std"], g["averaged"], len(g["runs"])) for g in groups] == [
        (3, None, 1, 5),
        (None, None, 0, 1),
        (None, None, 0, 1),
    ]
    assert groups[1]["changes"] == {LR: 1} and " 1/5 " in table
    for remark in (
        "done_copy: not averaged: the same seed as logs/done;",
        "stopped: not averaged: stopped (SIGTERM); 1.0000 at step 2",
        "failed: not averaged: failed (It broke.)",
        "nan: not averaged: diverged",
        "z_live: not averaged: running; 0.5000 at step 3",
    ):
        assert remark in table


def test_a_value_from_an_earlier_step_than_the_others_is_remarked_on(baton, workdir):
    make("full", 1)
    make("early", 2, seed=1, steps=3)
    table = baton("compare").out
    assert (
        table.count("!") == 1
        and "early: averaged, though it ends sooner; 2.0000 at step 3" in table
    )


def test_an_extended_run_is_remarked_on(baton, workdir):
    History(make("run", 1, step=2, saved_step=2, max_steps=2)).write(
        Attempt(2, 0, 0, "finished", start_step=2, step=4, saved_step=4, max_steps=4)
    )
    assert "logs/run: extended after step 2\n" in baton("compare").out


def test_a_queued_run_joins_its_group_though_nothing_is_filled_in(compare):
    make("begun", 1)
    queued = make("queued", 1, {"model.vocab_size": None, "datamodule.order": None}, seed=1)
    shutil.rmtree(queued / "attempts")
    (queued / "metrics.csv").unlink()
    (queued / "job_id").write_text("7")
    assert [(g["changes"], len(g["runs"]), g["averaged"]) for g in compare()] == [({}, 2, 1)]
    make("gpt2", 2, {"datamodule.tokenizer": "gpt2", "model.vocab_size": 50257})
    assert changes(compare()) == [{"datamodule.tokenizer": name} for name in ("bytes", "gpt2")]
    make("padded", 3, {"model.vocab_size": 512})
    assert [each["model.vocab_size"] for each in changes(compare())] == [257, 50257, 512]


def test_release_1_has_order_1(compare):
    make("old", 1, {"datamodule.order": None})
    make("resumed", 1, {"datamodule.order": 1}, seed=1)
    assert changes(compare()) == [{}]
    make("new", 2)
    orders = [(group["changes"], group["averaged"]) for group in compare()]
    assert orders == [({"datamodule.order": 1}, 2), ({"datamodule.order": 2}, 1)]
    (stored,) = compare(ROOT / "tests/fixtures/format_1/run")
    assert (stored["mean"], stored["details"][0]["tokens"]) == (None, 960)


def test_moved_data_is_the_same_data(compare):
    for seed, (path, text) in enumerate([("/a", "x"), ("/b", "x"), ("/b", None), ("/c", "y")]):
        data = text and pin(train=text)
        make(f"{seed}", seed, FILES | {"datamodule.path": path}, seed=seed, data=data)
    assert [(g["changes"]["datamodule.path"], g["averaged"]) for g in compare()] == [
        ("/a", 3),
        ("/c", 1),
    ]


def test_runs_with_no_usable_config_stand_alone(baton, compare):
    make("good", 1)
    script = make("script", 2, None) / "metrics.csv"
    script.write_text(script.read_text().replace("val/loss", "val_loss"))
    (make("torn", 3) / "config.yaml").write_text("seed: [")
    (make("newer", 4) / "config.yaml").write_text("experiment_name: a\ncallbacks: {}\nwhat: 1")
    (branch("lost", 5, {}, {2: {}}) / "lineage.json").write_text("{")
    alone = [{"run_dir": f"logs/{name}"} for name in ("script", "torn", "newer", "lost")]
    assert changes(compare()) == [{}, *alone]
    assert baton("compare").out.count("is damaged") == 2


def test_several_folders_hold_each_run_once(compare):
    make("x/a", 1)
    make("y/b", 3, seed=1)
    make("z/c", 9, seed=2)
    Path("link").symlink_to("logs/x")
    Path("notes.txt").touch()
    (group,) = compare("logs/x", "logs/x/a", "link", "notes.txt", "logs/y/b")
    assert (group["mean"], len(group["runs"])) == (2, 2)


def test_cooldowns_of_several_seeds_are_a_group_without_their_implied_keys(baton, compare):
    for seed in (0, 1):
        make(f"parent{seed}", 5, {"trainer.max_steps": 9}, seed=seed)
        branch(f"cool{seed}", 1 + seed, COOLDOWN, {2: {"trainer.max_steps": 9}}, seed=seed)
    cooled, parents = compare()
    assert (cooled["changes"], cooled["mean"]) == ({"branch.cooldown": 1, "branch.step": 2}, 1.5)
    assert parents["averaged"] == 2 and "its hours do not" in baton("compare").out


def test_cooldowns_show_how_their_parents_schedules_or_their_own_differ(compare):
    branch("a", 1, COOLDOWN, {2: {"scheduler.name": "constant"}})
    branch("b", 2, COOLDOWN, {2: {}})
    assert changes(compare()) == [{"scheduler.name": "constant"}, {"scheduler.name": "cosine"}]
    branch("c", 3, COOLDOWN | {"scheduler.min_lr_ratio": 0.5}, {2: {}})
    assert [each["scheduler.min_lr_ratio"] for each in changes(compare())[1:]] == [0, 0.5]


def test_branches_of_different_ancestors_are_told_apart(compare):
    branch("a", 1, {LR: 1}, {2: {LR: 1}})
    branch("b", 2, {LR: 1}, {2: {LR: 5}})
    assert changes(compare()) == [{f"{LR} until 2": 1}, {f"{LR} until 2": 5}]
    branch("c", 3, {LR: 1}, {1: {LR: 5}, 2: {LR: 1, "branch.step": 1}})
    branch("d", 4, {LR: 1}, {1: {LR: 5}, 2: {LR: 1, "branch.step": 1, "branch.skip_batches": 3}})
    *_, c, d = changes(compare())
    assert (c[f"{LR} until 1"], d["branch.skip_batches until 2"]) == (5, 3)
    assert len(compare()) == 4


def test_ancestors_that_changed_a_setting_at_different_steps_are_told_apart(compare):
    for step in (1, 2):
        branch(f"{step}", step, {LR: 1}, {step: {LR: 5}, 3: {LR: 1, "branch.step": step}})
    assert [each["branch.step until 3"] for each in changes(compare())] == [1, 2]


def test_a_branchs_flops_follow_the_context_of_each_stage(compare):
    longer = {"datamodule.seq_len": 20, "datamodule.batch_size": 5}
    make("short", 1)
    branch("both", 2, longer, {1: {}})
    make("long", 3, longer)
    short, both, long = (group["flops"] for group in compare())
    assert both == (short + 3 * long) / 4 > short
