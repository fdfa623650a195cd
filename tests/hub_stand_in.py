"""A Hugging Face Hub on the loopback address, with faults on demand and a log of requests.

with HubStandIn() as hub:
    hub.publish("acme/text", {"data/train.parquet": parquet_bytes(["one", "two"])})
    subprocess.run(command, env=os.environ | hub.environment(tmp_path))
"""

import hashlib
import io
import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

DROP = 0  # As a fault: close the connection half-way through the answer.
_ROUTE = re.compile(
    r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
)


@dataclass
class Request:
    method: str
    path: str
    file: str | None  # The dataset's file that was asked for, if any.
    start: int = 0
    sent: int = 0
    at_cdn: bool = False
    has_token: bool = False
    status: int = 0


def is_download(request: Request) -> bool:
    return request.method == "GET" and request.file not in (None, "README.md")


def parquet_bytes(
    texts: list[str | None], group_rows: int = 1000, field: str = "text", **options: Any
) -> bytes:
    sink = io.BytesIO()
    table = pa.table({"id": range(len(texts)), field: pa.array(texts, pa.string())})
    pq.write_table(table, sink, row_group_size=group_rows, **options)
    return sink.getvalue()


def articles(count: int) -> str:
    return "".join(f"\n = Title {n} = \n\n Text {n} . {'word ' * (n % 40)}\n" for n in range(count))


def wikitext_files(config: str, **splits: str) -> dict[str, bytes]:
    """Salesforce/wikitext's layout for these splits' texts: a row a line, training in two files."""
    files, card = {}, f"---\nconfigs:\n- config_name: {config}\n  data_files:\n"
    for split, text in splits.items():
        card += f"  - split: {split}\n    path: {config}/{split}-*\n"
        rows = [line if line.strip() else "" for line in text.splitlines(keepends=True)]
        shards = [rows[: len(rows) // 2], rows[len(rows) // 2 :]] if split == "train" else [rows]
        for index, shard in enumerate(shards):
            files[f"{config}/{split}-{index:05}-of-{len(shards):05}.parquet"] = parquet_bytes(shard)
    return files | {"README.md": f"{card}---\n".encode()}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # The default drops some of the connections that come at once.


class HubStandIn(_Server):
    """`fault` may answer a request with an HTTP status or `DROP`, or block to hold it up.

    With `redirects`, it grants each download and then sends it to a CDN on another port. As the
    real one is reported to, it signs a request's `Range` into the address, which serves no other.
    """

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.fault: Callable[[Request], int | None] = lambda request: None
        self.token: str | None = None  # When set, every dataset is gated by it.
        self.revisions: dict[tuple[str, str], tuple[str, dict[str, bytes]]] = {}
        self.redirects = False
        self.cdn: Any = _Server(("127.0.0.1", 0), _Handler)
        self.hub = self.cdn.hub = self

    def __enter__(self) -> "HubStandIn":
        for server in (self, self.cdn):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for server in (self, self.cdn):
            server.shutdown()
            server.server_close()

    def publish(self, dataset: str, files: dict[str, bytes]) -> str:
        """Make these files the dataset's `main`, and return the commit."""
        commit = hashlib.sha1(b"".join(n.encode() + data for n, data in files.items())).hexdigest()
        self.revisions[dataset, "main"] = self.revisions[dataset, commit] = (commit, files)
        return commit

    def fail(self, *faults: int) -> None:
        """Answer the next downloads with these faults, one each."""
        left = list(faults)
        self.fault = lambda request: left.pop(0) if left and is_download(request) else None

    def downloads(self) -> list[Request]:
        return [*filter(is_download, self.requests)]

    def environment(self, folder: Path) -> dict[str, str]:
        """For a new process. Tokenizers from the real Hub are then out of reach: use a folder."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "huggingface"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

    def redirect(self, monkeypatch: pytest.MonkeyPatch, folder: Path) -> None:
        """For this process, whose libraries have read the environment already."""
        import datasets
        from huggingface_hub import constants

        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "huggingface"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", self.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")


class _Handler(BaseHTTPRequestHandler):
    server: HubStandIn

    def do_GET(self) -> None:
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        route = _ROUTE.fullmatch(path)
        dataset, kind, revision, name = route.groups() if route else ("", None, None, None)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.record = Request(self.command, path, name if kind == "resolve" else None)
        self.record.start = int(span[1]) if span else 0
        self.record.at_cdn = at_cdn = self.server is hub.cdn
        self.record.has_token = "Authorization" in self.headers
        hub.requests.append(self.record)
        self.fault = hub.fault(self.record)
        if self.fault:
            return self.answer(self.fault)
        if (dataset, "main") not in hub.revisions:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if hub.token and not at_cdn and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        if (dataset, revision or "main") not in hub.revisions:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[dataset, revision or "main"]
        if kind in (None, "revision"):
            info = {"id": dataset, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, json.dumps(info).encode())
        if kind == "tree" and (entries := self.tree(files, name)):
            return self.answer(200, json.dumps(entries).encode())
        if kind == "tree" or name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        data = files[name]
        etag = hashlib.sha1(f"{commit}/{name}".encode()).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        if hub.redirects and not at_cdn and name != "README.md":
            signature = urlencode({"signed_range": self.headers.get("Range", "")})
            address = f"127.0.0.1:{hub.cdn.server_port}{urlsplit(self.path).path}"
            headers["Location"] = f"http://{address}?{signature}"
            return self.answer(302, headers=headers | {"X-Linked-Size": str(len(data))})
        signed = parse_qs(urlsplit(self.path).query).get("signed_range")
        if signed and signed != [self.headers.get("Range")]:
            return self.answer(403)
        if not span:
            return self.answer(200, data, headers)
        start, end = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
        headers["Content-Range"] = f"bytes {start}-{end}/{len(data)}"
        return self.answer(206, data[start : end + 1], headers)

    do_HEAD = do_GET

    def tree(self, files: dict[str, bytes], folder: str) -> list[dict[str, object]]:
        entries = {}
        for name, data in files.items():
            entries[Path(name)] = {"type": "file", "size": len(data)}
            entries |= {parent: {"type": "directory"} for parent in Path(name).parents[:-1]}
        recursive = "recursive=true" in self.path.lower()
        return [
            entry | {"path": str(path), "oid": "0" * 40}
            for path, entry in entries.items()
            if (Path(folder) in path.parents if recursive else Path(folder) == path.parent)
        ]

    def answer(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.record.status = status
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                body = body[: len(body) // 2] if self.fault == DROP else body
                self.record.sent = len(body)
                self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
