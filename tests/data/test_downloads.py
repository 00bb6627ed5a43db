import hashlib
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from data.originals import original, prepared, refusal, write_arrays, write_folder

from crosstrain.data.sources import downloads
from crosstrain.data.sources.remote import download_folder
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset

# Large enough that half of it is more than one read.
ORIGINAL = original((128, 128, 3))
NUMBERS = ("0", "1")


class Handler(BaseHTTPRequestHandler):
    """Serves `server.content`, behaving as `server.script` says, and then as `server.usual`."""

    def do_GET(self):
        server = self.server
        behaviour = server.script.pop(0) if server.script else server.usual
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        server.starts.append(start := int(asked[1]) if asked else 0)
        body, status = server.content[start:], 206 if asked else 200
        if isinstance(behaviour, int) or not body:
            self.send_error(behaviour if body else 416)
            return
        if behaviour in ("no ranges", "page"):
            status = 200
            body = b"<!DOCTYPE html><p>Sign in" if behaviour == "page" else server.content
        self.send_response(status)
        if status == 206:
            total = len(server.content)
            self.send_header("Content-Range", f"bytes {start}-{total - 1}/{total}")
        if behaviour == "encoded":
            self.send_header("Content-Encoding", "gzip")
        if behaviour != "half, no length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if behaviour.startswith("half") else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "PAUSES", (0, 0, 0))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = write_arrays(tmp_path / "served.npz", ORIGINAL).read_bytes()
        server.script, server.usual, server.starts = [], "well", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def remote(server, **source):
    url = f"http://127.0.0.1:{server.server_port}/files/my%20pets.bin?version=2"
    digest = hashlib.sha256(server.content).hexdigest()
    return {"url": url, "sha256": digest} | (source or {"npz": "pets.npz"})


def fetched(tmp_path, dataset):
    downloads.fetch(Dataset(**dataset))
    return prepared(tmp_path, **dataset)


def failure(dataset):
    with pytest.raises(CrosstrainError) as raised:
        downloads.fetch(Dataset(**dataset))
    assert not download_folder(Dataset(**dataset)).exists()
    return str(raised.value)


def test_a_download_shows_progress_and_is_made_once(tmp_path, server, capsys):
    with ThreadPoolExecutor() as pool:
        list(pool.map(downloads.fetch, [Dataset(**remote(server))] * 3))
    fetched(tmp_path, remote(server)).assert_holds(ORIGINAL, NUMBERS)
    assert server.starts == [0]
    assert "downloaded 0.5 of 0.5 MB" in capsys.readouterr().out


@pytest.mark.parametrize(
    "script", [[503, 429], ["page"], ["half", "no ranges"], ["half, no length"]], ids=str
)
def test_a_passing_fault_is_retried(tmp_path, server, script):
    server.script = list(script)
    fetched(tmp_path, remote(server)).assert_holds(ORIGINAL, NUMBERS)
    assert not server.script


def test_a_broken_connection_resumes_for_as_long_as_it_gets_further(tmp_path, server):
    server.script = ["half"] * 6
    fetched(tmp_path, remote(server)).assert_holds(ORIGINAL, NUMBERS)
    assert server.starts == sorted(set(server.starts))
    assert server.starts[1] == len(server.content) // 2


def test_half_a_file_stays_out_of_the_cache_and_is_resumed_by_the_next_run(tmp_path, server):
    server.script, server.usual = ["half"], "page"
    assert "an HTML page, not the file" in failure(remote(server))
    server.usual = "well"
    fetched(tmp_path, remote(server)).assert_holds(ORIGINAL, NUMBERS)
    assert server.starts[-1] == len(server.content) // 2


def test_a_download_that_was_changed_in_the_cache_is_not_used(tmp_path, server):
    downloads.fetch(dataset := Dataset(**remote(server)))
    [file] = download_folder(dataset).iterdir()
    shutil.copy(write_arrays(tmp_path / "other.npz", original()), file)
    assert f"{file.parent}: damaged" in refusal(tmp_path, **remote(server))


def test_a_wrong_checksum_shows_both(server):
    dataset = remote(server)
    message = failure(dataset | {"sha256": "0" * 64})
    assert f"is {dataset['sha256']}, but {'0' * 64} is expected" in message


def test_a_missing_file_is_not_retried_and_its_password_is_not_shown(server):
    server.usual, dataset = 404, remote(server)
    message = failure(dataset | {"url": dataset["url"].replace("//", "//me:secret@")})
    assert "404 Not Found" in message
    assert "secret" not in message
    assert len(server.starts) == 1


def test_without_a_network_the_error_says_where_to_put_the_file(tmp_path, server):
    server.shutdown()
    server.server_close()
    message = failure(remote(server))
    assert "cannot reach the server" in message
    shutil.copy(tmp_path / "served.npz", re.search("put it at (.*)", message)[1])
    fetched(tmp_path, remote(server)).assert_holds(ORIGINAL, NUMBERS)


@pytest.fixture
def archive(tmp_path, server):
    root = write_folder(tmp_path / "packed/pets-1.0/photos", ORIGINAL)
    rows = [f"{p.relative_to(root)},{p.parent.name},{p.parts[-3]}" for p in root.rglob("*.png")]
    (root / "list.csv").write_text("\n".join(["path,label,split", *sorted(rows)]))

    def serve():
        packed = shutil.make_archive(tmp_path / "pets", "gztar", tmp_path / "packed")
        server.content, server.usual = (tmp_path / packed).read_bytes(), "encoded"

    return root, serve


@pytest.mark.parametrize(
    "source",
    [
        {"folder": "."},
        {"folder": "pets.tar.gz"},
        {"folder": "photos"},
        {"folder": "pets-1.0/photos"},
        {"csv": "list.csv"},
    ],
    ids=str,
)
def test_the_source_is_found_inside_a_downloaded_archive(tmp_path, server, archive, source):
    archive[1]()
    fetched(tmp_path, remote(server, **source)).assert_holds(ORIGINAL)


def test_a_mistyped_path_does_not_make_classes_of_an_archive_s_datasets(tmp_path, server, archive):
    root, serve = archive
    shutil.copytree(root, root.with_name("drawings"))
    serve()
    downloads.fetch(Dataset(**(dataset := remote(server, folder="phots"))))
    assert 'has no phots; it holds "drawings", "photos"' in refusal(tmp_path, **dataset)


def test_a_downloaded_manifest_cannot_list_other_files(tmp_path, server, archive):
    root, serve = archive
    (root / "list.csv").write_text(f"path,label\n{root}/train/cat/000.png,cat\n")
    serve()
    downloads.fetch(Dataset(**(dataset := remote(server, csv="list.csv"))))
    assert "leads outside the download" in refusal(tmp_path, **dataset)
