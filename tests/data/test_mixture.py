import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.schema import Config, DataConfig, Phase, SourceConfig, TrainerConfig
from baton.data.sampling import stream
from baton.data.sampling.mixture import schedule
from baton.errors import InputError
from baton.launch import prepare
from tests.data.corpora import digests, file_bytes, files_config, make_texts, opened, take, write

pytestmark = pytest.mark.usefixtures("small_blocks")
PHASES = [Phase(21, {"code": 1, "ids": 2})]


@pytest.fixture
def config(tmp_path, stand_in):
    """The Hub, files and tokens together. A token says which source it is from."""
    pages = {f"train-{n}.parquet": file_bytes("a.parquet", [f"w{n}" * 60] * 60) for n in range(9)}
    stand_in.publish("acme/web", pages)
    code = write(tmp_path / "code.jsonl", ["c" * n for n in range(10, 40)])
    ids = write(tmp_path / "ids.bin", np.full(5000, 7, "<u2").tobytes())
    sources = {
        "web": SourceConfig("huggingface", "acme/web", weight=7),
        "code": SourceConfig("files", str(code), weight=3),
        "ids": SourceConfig("files", str(ids), weight=0.5),
        "probe": SourceConfig("files", str(write(tmp_path / "p.jsonl", ["p" * 9] * 7)), weight=0),
    }
    return DataConfig(mixture=sources, phases=PHASES, seq_len=16, batch_size=6)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(1e-4, 1) | st.integers(1, 500), min_size=1, max_size=12))
def test_no_source_is_ever_a_sequence_from_its_share(weights):
    shares = {f"s{n}": weight / sum(weights) for n, weight in enumerate(weights)}
    owed, again = dict.fromkeys(shares, 0), dict.fromkeys(shares, 0)
    chosen = schedule(shares, owed, 700)
    assert [name for _ in range(100) for name in schedule(shares, again, 7)] == chosen
    for name, share in shares.items():
        assert np.abs(np.cumsum(np.array(chosen) == name) - share * np.arange(1, 701)).max() < 1


def test_rows_follow_the_weights_of_each_phase_and_sources_repeat(config):
    letters = {"web": {*b"w012345678"}, "code": {*b"c"}, "ids": {7}}
    counts, due = Counter(), Counter()
    batches = take(config, 60)
    for step, batch in enumerate(batches, 1):
        for row, source in zip(batch.tokens.tolist(), batch.sources, strict=True):
            assert {*row} - {256} <= letters[source]
        counts.update(batch.sources)
        weights = {"web": 7, "code": 3, "ids": 0.5} if step < 21 else {"code": 1, "ids": 2}
        due.update({name: 6 * weight / sum(weights.values()) for name, weight in weights.items()})
        assert {*batch.sources} <= weights.keys()
        assert all(abs(counts[name] - due[name]) < 1 for name in due)
        assert Counter(batch.position["sequences"]) == counts
    assert batches[-1].position["sources"]["code"]["epoch"] == 2 and batches[-1].epoch == 0
    assert digests(replace(config, phases=[]), 20) == [batch.digest for batch in batches[:20]]


def test_a_source_gives_what_it_would_alone_and_an_epoch_waits_for_the_slowest(config):
    batches = take(config, 120)
    code = [
        row
        for b in batches
        for row, name in zip(b.tokens, b.sources, strict=True)
        if name == "code"
    ]
    alone = take(files_config(config.mixture["code"].path, batch_size=1), len(code))
    assert torch.equal(torch.stack(code), torch.cat([batch.tokens for batch in alone]))
    assert [b.epoch for b in batches] == [
        b.position["sources"].get("ids", {}).get("epoch", 0) for b in batches
    ]
    assert sum(batch.ends_epoch for batch in batches) == batches[-1].epoch == 1


@pytest.mark.slow
def test_any_position_resumes_on_any_ranks_with_no_cache(config, tmp_path):
    with opened(config) as module:
        reference = [module.next_batch() for _ in range(70)]
    for step, world in ((1, 2), (19, 1), (20, 4), (21, 1), (45, 2)):
        position = json.loads(json.dumps(reference[step - 1].position))
        cold = replace(config, cache_dir=str(tmp_path / f"cold_{step}"))
        cold.mixture = dict(reversed(config.mixture.items()))
        resumed = {"pin": module.pin, "position": position, "world_size": world}
        ranks = [take(cold, 25, rank=rank, **resumed) for rank in range(world)]
        for whole, *shares in zip(reference[step : step + 25], *ranks, strict=True):
            assert torch.equal(whole.tokens, torch.cat([share.tokens for share in shares]))
            assert whole.sources == sum((share.sources for share in shares), ())
            assert all(share.position == whole.position for share in shares)


def test_a_source_of_weight_0_is_validated_on_whole(config):
    with opened(config) as module:
        scored = Counter()
        for batch in module.val_dataloader():
            scored[batch.source] += int((batch.targets >= 0).sum())
    assert scored["probe"] == 70 and scored["ids"] == pytest.approx(250, abs=4) and len(scored) == 4


def test_a_sweep_over_weights_is_prepared_at_once(config, stand_in, monkeypatch, capsys):
    monkeypatch.setattr(stream, "LOOKAHEAD_TOKENS", 0)
    heavier = replace(config, phases=[Phase(21, {"web": 5, "code": 1, "ids": 1})])
    members = [Config(datamodule=d, trainer=TrainerConfig(max_steps=90)) for d in (config, heavier)]
    prepare.prepare(*members)
    said = capsys.readouterr().out
    assert said.count("web: Prepared") == 1 and said.count("enough for the run") == 2
    stand_in.requests.clear()
    assert digests(config, 90) != digests(heavier, 90) and not stand_in.requests


def test_prepare_checks_the_free_space_first(tmp_path, cache_dir, monkeypatch):
    data = files_config(write(tmp_path / "a.jsonl", make_texts(9000)))
    config, usage = (
        Config(datamodule=data, trainer=TrainerConfig(max_steps=None)),
        prepare.shutil.disk_usage("/"),
    )
    monkeypatch.setattr(prepare.shutil, "disk_usage", lambda path: usage._replace(free=10_000))
    with pytest.raises(InputError, match=r"needs about .* MB more.*10\.0 kB free"):
        prepare.prepare(config)
    assert sum(path.stat().st_size for path in cache_dir.rglob("*.cache")) < 1_000_000


def test_a_sources_fault_names_its_own_keys(config):
    config.mixture["code"].text_field = "body"
    with pytest.raises(InputError, match=r"set datamodule\.mixture\.code\.text_field"):
        take(config, 1)
    with pytest.raises(InputError, match=r"set datamodule\.mixture\.code\.text_field"):
        prepare.prepare(Config(datamodule=config, trainer=TrainerConfig(max_steps=90)))


def test_positions_restart_at_documents_and_where_blocks_were_shuffled_apart(tmp_path):
    """Each id of this file is its place in a block of 100, and an end-of-text is at 40."""
    ids = np.tile(np.where(np.arange(100) == 40, 256, np.arange(100)), 30).astype("<u2")
    path, other = (write(tmp_path / name, ids.tobytes()) for name in ("a.bin", "b.bin"))
    plain = files_config(path, val_path=str(other), seq_len=64)
    masked = take(replace(plain, mask_documents=True), 20)
    assert [batch.digest for batch in masked] == digests(plain, 20)
    for batch in masked:
        begins = (batch.inputs == 0) | (batch.inputs == 41) | (torch.arange(64) == 0)
        assert torch.equal(batch.positions == 0, begins)
        assert torch.equal(batch.positions.diff() == 1, ~begins[:, 1:])


def test_an_epoch_follows_the_sources_of_its_phase(config):
    """A pass over `code` is about 45 sequences, and it has made several by the change."""
    config.phases = [Phase(80, {"code": 1})]
    ends = [step for step, batch in enumerate(take(config, 130), 1) if batch.ends_epoch]
    assert ends[0] == 79 and {*np.diff(ends[1:])} <= {7, 8} and len(ends) > 5


def test_no_source_trains_on_what_another_validates_on(config, tmp_path):
    config.mixture["code"].path = f"{tmp_path}/*.jsonl"
    with pytest.raises(InputError, match=r"code would train on .*p\.jsonl, which probe validates"):
        take(config, 1)
    config.mixture["code"].test_path = config.mixture["probe"].path
    assert not any(ord("p") in batch.tokens for batch in take(config, 40))
