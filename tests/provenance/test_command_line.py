"""What a command line may leave out, and how it may be spelt."""

from pathlib import Path

import pytest

from tests.provenance.project import STOP, TINY, succeeds
from tests.support import saved


@pytest.mark.parametrize("section", ["checkpoint", "+callbacks.hpc_checkpoint"])
def test_keep_rules_hold_until_they_are_changed_by_name(project, baton, section):
    rules = [f"{section}.keep_every_n_steps=1", f"{section}.keep_last=1"]
    assert baton(*TINY, *rules, STOP, "run_dir=run").code == 75
    succeeds(baton(*TINY, "run_dir=run"))
    assert saved("run") == [1, 2, 3, 4, 5, 6]
    succeeds(baton("resume", "run", f"{section.lstrip('+')}.keep_every_n_steps=3"))
    assert saved("run") == [3, 6]


def test_keep_rules_outlive_the_callback_that_had_them(project, baton):
    saver = "+callbacks.h={_target_:baton.api.HpcCheckpoint,keep_every_n_steps:1}"
    assert baton(*TINY, saver, STOP, "run_dir=run").code == 75
    succeeds(baton(*TINY, "run_dir=run"))
    assert saved("run") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("key", ["run_dir", "log_dir", "datamodule.cache_dir", "hydra.run.dir"])
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_url_is_no_place_to_write(project, baton, key, sweep):
    result = baton(*TINY, *sweep, f"{key}=nowhere://lab/run")
    assert result.code == 2 and "is a URL" in result.err
    assert not list(Path().rglob("nowhere*"))


def test_values_need_no_quotes_in_any_language(project, baton):
    Path("corpus.jsonl").rename("données d été.jsonl")
    Path("数据.jsonl").symlink_to("données d été.jsonl")
    paths = "datamodule.path=données d été.jsonl,数据.jsonl"
    succeeds(baton("-m", *TINY, paths, "log_dir=журнал", "trainer.max_steps=1"))
    assert list(Path("журнал/debug").iterdir())
    mixture = "+datamodule.mixture.a={source:files,path:数据.jsonl}"
    shown = succeeds(baton("datamodule=mixture", mixture, "--cfg=job")).out
    assert "path: 数据.jsonl" in shown
