import re

import pytest


def plan(baton, *argv):
    result = baton("plan", "model.vocab_size=50257", *argv)
    assert result.code == 0, result.err
    return dict(re.split(r"  +", line.strip(), maxsplit=1) for line in result.out.splitlines())


def test_hf_wikitext(baton, workdir):
    said = plan(baton, "experiment=hf_wikitext")
    assert (said["Parameters"], said["Tokens"]) == ("38,772,480", "8,192,000")
    assert said["Checkpoint"] == "0.47 GB each" and not list(workdir.iterdir())


@pytest.mark.parametrize(("size", "nodes"), [("124m", 1), ("1b", 1), ("8b", 2)])
def test_each_preset_fits_its_h100s(baton, size, nodes):
    said = plan(
        baton, f"experiment=fineweb_{size}", "trainer.devices=8", f"trainer.num_nodes={nodes}"
    )
    assert said["Fits"].startswith("yes")


def test_a_card_without_bf16_is_planned_in_fp32(baton):
    argv = ["experiment=fineweb_124m", "datamodule.micro_batch_size=4"]
    old, new = (plan(baton, *argv, "--gpu", gpu) for gpu in ("v100", "l40"))
    assert "has no bf16" in old["Precision"] and new["Precision"].startswith("bf16")
    activations = [float(said["activations"].split()[0]) for said in (old, new)]
    assert activations[0] == pytest.approx(2 * activations[1], abs=0.02)
    hours = [float(said["Hours"].split()[0]) for said in (old, new)]
    assert hours[0] / hours[1] == pytest.approx(181 / 15.7, rel=0.01)
    refused = baton("plan", "model.vocab_size=300", "trainer.precision=bf16", "--gpu", "t4")
    assert refused.code == 2 and "no bf16" in refused.err


def test_host_memory_has_room_for_a_nodes_copies_of_the_checkpoint(baton):
    def gigabytes(*argv):
        said = plan(baton, "experiment=fineweb_1b", "trainer.devices=8", *argv)
        return [float(said[key].split()[0]) for key in ("checkpoint copy", "Host memory a node")]

    (sharded, total), (replicated, more) = gigabytes(), gigabytes("trainer.strategy=ddp")
    # Replicas divide whole tensors, so each may get up to an embedding more than its eighth.
    embedding = 4 * 50257 * 2048 / 1e9
    assert sharded == 13.29 < total
    assert replicated == pytest.approx(sharded + 8 * embedding, abs=0.011)
    assert more - total == pytest.approx(replicated - sharded, abs=0.021)


def test_8b_does_not_fit_one_gpu_and_hours_follow_mfu(baton):
    slow = plan(
        baton, "experiment=fineweb_8b", "--mfu", "0.25", "--job-hours", "4", "--gpu", "A100"
    )
    fast = plan(baton, "experiment=fineweb_8b", "--mfu=0.5", "--gpu=a100")
    hours = [float(said["Hours"].split()[0].replace(",", "")) for said in (slow, fast)]
    assert slow["Fits"].startswith("no") and hours[0] == pytest.approx(2 * hours[1], rel=1e-3)
    assert int(slow["SLURM jobs"].split()[0].replace(",", "")) == pytest.approx(
        hours[0] / 4, rel=0.02
    )


def test_unequal_shares_cost_the_time_of_the_largest_and_keep_a_large_micro_batch(baton):
    five, one = (plan(baton, "experiment=fineweb_124m", f"trainer.devices={n}") for n in (5, 1))
    assert five["Sequences a device"] == "103 on 2 of them, and 102 on 3"  # and 103 is a prime
    assert five["Micro-batch"] == "52 x 1024 tokens"
    many = plan(baton, "experiment=fineweb_124m", "trainer.devices=511", "--mfu=0.001")
    hours = [float(said["Hours"].split()[0]) for said in (many, one)]
    assert hours[0] == pytest.approx(400 * hours[1] * 2 / 512, rel=0.03)


def test_plan_with_a_launcher_submits_nothing(baton, workdir):
    launcher = ["-m", "hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=4"]
    assert plan(baton, "experiment=debug", *launcher)["Devices"].startswith("4 x")
    assert not (workdir / "logs" / "debug").exists()
