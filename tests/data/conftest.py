from collections.abc import Iterator
from pathlib import Path

import pytest

from baton import hub
from baton.data import blocks, order, order_1, parquet, readers, token_source
from tests.hub_stand_in import HubStandIn


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> Path:
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("BATON_CACHE", str(folder))
    return folder


@pytest.fixture
def small_blocks(monkeypatch: pytest.MonkeyPatch) -> None:
    """Gives a few kilobytes of text the many blocks, parts and windows of a large corpus."""
    for module in (blocks, order_1):
        monkeypatch.setattr(module, "BLOCK_CHARS", 400)
    monkeypatch.setattr(order, "WINDOW_CHARS", 16 * 400)
    monkeypatch.setattr(readers, "PIECE_CHARS", 100)
    monkeypatch.setattr(parquet, "PART_BYTES", 2000)
    monkeypatch.setattr(order_1, "ROW_GROUP_STRETCH", 3)
    for module in (token_source, order_1):
        monkeypatch.setattr(module, "BLOCK_TOKENS", 100)


@pytest.fixture
def stand_in(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[HubStandIn]:
    monkeypatch.setattr(hub, "FIRST_BACKOFF_SECONDS", 0.001)
    with HubStandIn() as server:
        server.redirect(monkeypatch, tmp_path)
        yield server
