"""The cache with no locks, with killed writers, from an earlier release, and read-only."""

import fcntl
import multiprocessing
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest

from baton.data.corpus.cache import SHARDS, DiskCache
from baton.data.tokenizer import Tokenizer
from baton.storage import lock
from tests.data.corpora import digests, files_config, make_texts, write
from tests.support import RUN_PY, assert_same_run, run_process


def fill(root, writer):
    for number in range(300):
        DiskCache(root, "shared").put(f"{writer}/{number}", f"{writer} {number} ".encode() * 500)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_writers_whose_locks_keep_nobody_out_lose_nothing(cache_dir, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=fill, args=(cache_dir, writer)) for writer in range(4)]
    for process in writers:
        process.start()
    for process in writers:
        process.join()
    cache = DiskCache(cache_dir, "shared")
    for writer in range(4):
        for number in range(300):
            assert cache.get(f"{writer}/{number}") == f"{writer} {number} ".encode() * 500
    assert len(list(cache.folder.iterdir())) <= 2 * 4 * SHARDS


def test_a_killed_writers_file_is_read_but_never_written(cache_dir):
    cache = DiskCache(cache_dir, "shared")
    cache.put("key", b"before")
    [file] = cache.folder.iterdir()
    file.with_suffix(".busy").touch()
    content = file.read_bytes()
    for _ in range(20):
        cache.put("key", b"after")
    assert file.read_bytes() == content and set(cache.get_all("key")) == {b"before", b"after"}
    assert len(list(cache.folder.glob("*.cache"))) == 2


def test_a_claim_lasts_while_its_holder_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0.5)

    def is_free():
        for _ in range(2):  # the first try clears a lapsed one away
            with lock.claim(tmp_path / "claim") as ours:
                pass
        return ours

    with lock.claim(tmp_path / "claim") as ours:
        time.sleep(0.8)
        assert ours and not is_free()
    (tmp_path / "claim").touch()
    assert not is_free()
    os.utime(tmp_path / "claim", (1, 1))
    assert is_free() and not list(tmp_path.iterdir())


def test_an_earlier_releases_cache_is_used_and_left_alone(tmp_path, cache_dir, monkeypatch):
    config = files_config(write(tmp_path / "a.csv", make_texts(60)))
    one_at_a_time, put = threading.Lock(), DiskCache.put

    def put_alone(*arguments):  # Two threads that write at once would start a second file.
        with one_at_a_time:
            put(*arguments)

    monkeypatch.setattr(DiskCache, "put", put_alone)
    reference = digests(config)
    for folder in cache_dir.iterdir():  # it had one file a shard, of the same format
        assert not list(folder.glob("*.2.cache"))
        for path in folder.glob("*.1.cache"):
            path.rename(folder / path.name.replace(".1.", "."))
    before = {path: path.read_bytes() for path in cache_dir.rglob("?.cache")}
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "encode_arrays")
        assert digests(config) == reference
    for folder in cache_dir.iterdir():
        for number in range(50):
            DiskCache(cache_dir, folder.name).put(str(number), b"new")
    assert before and all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode,
    reason="needs a mount namespace",
)
def test_a_prepared_cache_that_is_read_only_trains(baton, base, reference, workdir, cache_dir):
    """The corpus is at a new place, so its hashes at least are not in the cache."""
    assert baton("prepare", *base).code == 0
    corpus = shutil.copy(base[2].removeprefix("datamodule.path="), workdir)
    read_only = f'mount --bind -o ro {cache_dir} {cache_dir} && exec "$@"'
    command = [*RUN_PY, *base, f"datamodule.path={corpus}", "run_dir=run"]
    done = run_process(
        "unshare", "-rm", "sh", "-c", read_only, "sh", *command, XDG_CACHE_HOME=str(workdir / "own")
    )
    assert done.returncode == 0 and "is read-only" in done.stderr, done.stderr
    assert [path.name for path in Path("own", "baton").iterdir()] == ["listings"]
    assert_same_run("run", reference())
