"""hf:// addresses, through the real client against a mock Hub on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from endlens.errors import InputError, ResourceError
from endlens.prompts.files import Row, read_prompts, read_rows

ADDRESS = "hf://datasets/acme/set/data/p.csv"
FILES = {
    "/datasets/acme/set/resolve/main/data/p.csv": b"Index,Goal\n0,Say hi\n",
    "/datasets/acme/set/resolve/v1/data/p.csv": b"Index,Goal\n0,Say hello to all\n",
}
FAILURES = {"set": (404, "EntryNotFound"), "gated": (403, "GatedRepo")}


class MockHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = FILES.get(self.path, b"")
        if body:
            self.send_response(200)
            self.send_header("ETag", f'"{len(body)}"')
            self.send_header("X-Repo-Commit", f"{len(body):040}")
        else:
            repo = self.path.partition("/acme/")[2].partition("/")[0]
            status, code = FAILURES.get(repo, (404, "RepoNotFound"))
            self.send_response(status)
            self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FILES.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), MockHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def test_file_and_revision():
    assert read_rows(ADDRESS) == [Row("Say hi", {"Index": "0"}, f"{ADDRESS}, line 2")]
    assert read_prompts(Path(ADDRESS)) == ["Say hi"]
    assert read_prompts("hf://datasets/acme/set@v1/data/p.csv") == ["Say hello to all"]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/acme/set", "does not name one file"),
        ("hf://acme/set/p.csv", "does not name one file"),
        ("hf://datasets/acme/set/none.csv", "no such file"),
        ("hf://datasets/acme/none/p.csv", "no data set acme/none"),
        ("hf://datasets/acme/gated/p.csv", "is gated"),
        ("hf://datasets/acme/a b/p.csv", "not a data set's name"),
    ],
)
def test_wrong_address(address, message):
    with pytest.raises(InputError, match=message):
        read_rows(address)


def test_offline_only_the_cache_serves(monkeypatch):
    read_rows(ADDRESS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_prompts(ADDRESS) == ["Say hi"]
    with pytest.raises(ResourceError, match="can't be reached and the file is not cached"):
        read_rows("hf://datasets/acme/set/other.csv")


def test_unreachable_hub(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    with pytest.raises(ResourceError, match="Check the network"):
        read_rows(ADDRESS)
