"""Fetch a `url` source into the cache: resumed, retried, and checked before it is let in."""

import os
import re
import shutil
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
import urllib3

from crosstrain import events, files
from crosstrain.data.sources.remote import DOWNLOADED_FILE, download_folder
from crosstrain.errors import CrosstrainError
from crosstrain.locks import hold, locked
from crosstrain.study.datasets import Dataset

PAUSES = (0.5, 1.0, 2.0, 4.0)
"""Seconds before each retry. An attempt that gets further than any before resets them."""
_TIMEOUTS = (15, 60)


class DownloadFailed(Exception):
    def __init__(self, cause: str, *, is_final: bool = False) -> None:
        super().__init__(cause)
        self.is_final = is_final


def fetch(dataset: Dataset) -> None:
    assert dataset.url and dataset.sha256 and dataset.path
    folder = download_folder(dataset)
    hold(folder)
    if folder.is_dir():
        return
    with locked(folder), files.explaining_full_disk(folder):
        if folder.is_dir():
            return
        part = folder.with_name(f"{folder.name}.part")
        by_hand = files.cache_root() / "downloads" / "manual" / _file_name(dataset.url)
        copies = filter(Path.is_file, (by_hand, dataset.path))
        if copy := next((each for each in copies if files.sha256_of(each) == dataset.sha256), None):
            shutil.copyfile(copy, part)
        else:
            _download_or_explain(dataset.url, dataset.sha256, part, by_hand)
        with files.replacing(folder) as draft:
            draft.mkdir()
            part.rename(draft / DOWNLOADED_FILE)


def _download_or_explain(url: str, sha256: str, part: Path, by_hand: Path) -> None:
    try:
        download(url, sha256, part)
    except DownloadFailed as failure:
        by_hand.parent.mkdir(exist_ok=True)
        there = "; the file that is there now has another checksum" if by_hand.exists() else ""
        raise CrosstrainError(
            f"{_shown(url)}: {failure}\nto go on without the network, fetch that file elsewhere "
            f"and put it at {by_hand}{there}"
        ) from None


def download(url: str, sha256: str, part: Path) -> None:
    """Complete `part`, which an earlier run may have begun, so that it has this checksum."""
    events.note(f"downloading {_shown(url)}")
    failures, furthest, mismatches = 0, _size(part), 0
    while True:
        try:
            _receive(url, part)
            if (found := files.sha256_of(part)) == sha256:
                return
            # Once may be a stale part, or a connection that closed without a stated length.
            mismatches += 1
            part.unlink()
            raise DownloadFailed(
                f"the file's sha256 checksum is {found}, but {sha256} is expected; check "
                "both the url and the sha256",
                is_final=mismatches > 1,
            )
        except DownloadFailed as failure:
            if _size(part) > furthest:
                failures, furthest = 0, _size(part)
            if failure.is_final or failures == len(PAUSES):
                raise
            events.note(f"trying again: {failure}")
            time.sleep(PAUSES[failures])
            failures += 1


def _receive(url: str, part: Path) -> None:
    """Add to `part` what it still lacks."""
    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        with requests.get(
            url, headers=headers, stream=True, timeout=_TIMEOUTS, verify=_trusted()
        ) as response:
            status = response.status_code
            if status == 416 and have:
                return
            if status not in (200, 206):
                is_final = status < 500 and status not in (408, 429)
                raise DownloadFailed(
                    f"the server answered {status} {response.reason}", is_final=is_final
                )
            resumed = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            start = min(have, int(resumed[1])) if status == 206 and resumed else 0
            _save(response, part, start)
    except requests.exceptions.SSLError:
        raise DownloadFailed(
            "the server's certificate could not be verified", is_final=True
        ) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        is_early = isinstance(error, requests.RequestException)
        cause = "cannot reach the server" if is_early else "the connection broke"
        raise DownloadFailed(f"{cause} ({type(error).__name__})") from None


def _trusted() -> str | bool:
    """Requests alone would pass over SSL_CERT_FILE, which uv and the hub's client read."""
    return os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE") or True


def _save(response: requests.Response, part: Path, start: int) -> None:
    length = response.headers.get("Content-Length", "")
    if length.isdecimal():
        events.note(files.describe_download(int(length), part.parent))
    total = start + int(length) if length.isdecimal() else None
    progress = events.Progress("downloaded", total, "MB", 10**6)
    progress.done = start
    # The raw stream, since some servers call a .tar.gz "gzip-encoded", which would unpack it.
    chunk = response.raw.read(256, decode_content=False)
    if not start and re.match(rb"\s*<(!doctype html|html|head)", chunk, re.IGNORECASE):
        raise DownloadFailed("the server sent an HTML page, not the file; use a direct link")
    with part.open("ab") as file:
        file.truncate(start)
        while chunk:
            progress.advance(file.write(chunk))
            chunk = response.raw.read(1 << 16, decode_content=False)
    progress.show()


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _file_name(url: str) -> str:
    name = unquote(urlsplit(url).path).rpartition("/")[2]
    return re.sub(r"[^\w.+-]", "_", name).lstrip(".")[-60:] or "download"


def _shown(url: str) -> str:
    """Leave out the password, since logs are shared."""
    return re.sub(r"//[^/@]*@", "//", url, count=1)
