import bz2
import hashlib
import http.server
import threading

import numpy as np
import pytest
from torchvision.datasets import USPS

from dafl_core.data.downloads import download_split
from dafl_core.errors import DaflError

ARCHIVE = bz2.compress(b"".join(b"%d%s\n" % (label, b" 1:0.5" * 256) for label in (1, 2, 3)))


@pytest.fixture
def server(monkeypatch):
    """Serves USPS. The connection closes after `server.byte_count` bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(ARCHIVE)))
            self.end_headers()
            self.wfile.write(ARCHIVE[: self.server.byte_count])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.byte_count = len(ARCHIVE)
        url = f"http://127.0.0.1:{server.server_port}/usps.t.bz2"
        entry = [url, "usps.t.bz2", hashlib.md5(ARCHIVE).hexdigest()]
        monkeypatch.setattr(USPS, "split_list", {"test": entry})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download_labels(directory):
    with np.load(download_split(directory, "usps", "test")) as arrays:
        return arrays["labels"].tolist()


def test_retry_recovers_from_an_interrupted_download(server, tmp_path):
    server.byte_count = 20
    with pytest.raises(DaflError, match=r"USPS could not be downloaded.*Try again"):
        download_labels(tmp_path)
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    server.byte_count = len(ARCHIVE)
    assert download_labels(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize("name", ["usps.t.bz2", ".USPS.partial/usps.t.bz2"])
@pytest.mark.parametrize("content", [b"", ARCHIVE[:20], b"<html>"], ids=["empty", "cut", "html"])
def test_damaged_file_is_replaced(name, content, server, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert download_labels(tmp_path) == [0, 1, 2]
    assert (tmp_path / "usps.t.bz2").read_bytes() == ARCHIVE
