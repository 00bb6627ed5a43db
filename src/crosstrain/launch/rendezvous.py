"""A group's processes find each other in a folder, which machines must share."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from crosstrain.backends.loopback import LOOPBACK
from crosstrain.files import write_atomically

POLL_S = 0.02


@dataclass(frozen=True)
class Rendezvous:
    folder: Path
    world_size: int

    def post(self, kind: str, rank: int, text: str = "") -> None:
        write_atomically(self.folder / f"{kind}.{rank}", text, durable=False)

    def posted(self, kind: str) -> dict[int, str]:
        # Listing the folder, unlike asking for a name, makes NFS look at the server again.
        found = {}
        for path in self.folder.glob(f"{kind}.*"):
            with suppress(ValueError, FileNotFoundError):
                found[int(path.suffix[1:])] = path.read_text(encoding="utf-8")
        return found

    def exchange(self, kind: str, rank: int, text: str = "") -> tuple[str, ...]:
        """Return every rank's text. The supervisor, which sees who is missing, limits the wait."""
        self.post(kind, rank, text)
        while len(found := self.posted(kind)) < self.world_size:
            time.sleep(POLL_S)
        return tuple(found[each] for each in range(self.world_size))

    def arrive(self, rank: int, host: str) -> tuple[str, ...]:
        """Return every rank's address. The port is held until the moment the framework takes it."""
        with socket.socket() as reserved:
            reserved.bind((LOOPBACK if host == LOOPBACK else "", 0))
            return self.exchange("address", rank, f"{host}:{reserved.getsockname()[1]}")

    def leave(self, rank: int) -> None:
        """To a framework, a peer that leaves while it still works is a peer that has failed."""
        self.exchange("done", rank)
