"""A worker's own watch over its sockets, where Linux is older than 5.6 or forbids the gate."""

import errno
import os
import socket
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from crosstrain import events
from crosstrain.backends.loopback import DESCRIPTORS, borrowed
from crosstrain.launch.firewall import steering
from crosstrain.launch.firewall.peers import Network, cannot_admit

# New sockets come in bursts, and later looks would only take time from the training loop.
_FIRST_PAUSE_S, _LAST_PAUSE_S, _SLOWING = 0.001, 0.1, 1.002


def start_watch(peers: Collection[Network]) -> None:
    threading.Thread(target=_Watch(peers).run, daemon=True).start()


class _Watch:
    def __init__(self, peers: Collection[Network]) -> None:
        self._peers = peers
        self._decoys: dict[object, socket.socket] = {}
        self._ports: set[int] = set()
        self._pause = _FIRST_PAUSE_S

    def run(self) -> None:
        try:
            while True:
                for descriptor in DESCRIPTORS.iterdir():
                    self._look_at(descriptor)
                time.sleep(self._pause)
                self._pause = min(_LAST_PAUSE_S, self._pause * _SLOWING)
        except OSError as error:
            events.error(str(cannot_admit(error)))
            os._exit(1)

    def _look_at(self, descriptor: Path) -> None:
        with borrowed(descriptor) as found:
            if found is None or not steering.is_tcp(found):
                return
            address = found.getsockname()
            if not steering.is_listening(found):
                if address[1] in self._ports:
                    self._vet(found)
            elif address not in self._decoys:
                self._ports.add(address[1])
                self._pause = _FIRST_PAUSE_S
                try:
                    self._decoys[address] = steering.divert_non_peers(found, self._peers)
                except OSError as error:
                    # A connection that came first holds the port, until it has been vetted.
                    if error.errno != errno.EADDRINUSE:
                        raise

    def _vet(self, connection: socket.socket) -> None:
        """Cut off a stranger who came before the socket was found."""
        with suppress(OSError):
            steering.share_port(connection)
            peer = ip_address(connection.getpeername()[0].removeprefix("::ffff:"))
            if not any(peer in network for network in self._peers):
                connection.shutdown(socket.SHUT_RDWR)
