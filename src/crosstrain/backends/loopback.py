"""Keep a process group that lives on one machine from being reached from any other.

The frameworks' servers listen on every interface, whatever address they are given, and none checks
who connects. So their sockets are tied to the loopback device as soon as they appear,
which Linux allows any user since 5.7. launch/firewall/ guards any other group.
"""

import ipaddress
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crosstrain.backends.api import ProcessGroup

LOOPBACK = "127.0.0.1"
_DEVICE = "lo"
DESCRIPTORS = Path("/proc/self/fd")
_POLL_S = 0.001


@contextmanager
def confining(process_group: ProcessGroup) -> Iterator[None]:
    """Wrap the call that makes a framework listen, which may then wait for its peers."""
    is_local = all(address.startswith(f"{LOOPBACK}:") for address in process_group.addresses)
    if is_local and sys.platform == "linux":
        # These two libraries can be told.
        os.environ.update(GLOO_SOCKET_IFNAME=_DEVICE, NCCL_SOCKET_IFNAME=_DEVICE)
    if not (is_local and can_confine()):
        yield
        return
    port = int(process_group.addresses[process_group.rank].rpartition(":")[2])
    ended = threading.Event()

    def watch() -> None:
        with suppress(OSError):
            while not (_confine(port) or ended.wait(_POLL_S)):
                pass

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    _confine(port)


def can_confine() -> bool:
    with suppress(OSError, AttributeError), socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE.encode())
        return True
    return False


def _confine(port: int) -> bool:
    """Tie the port's listeners to the loopback device, and say whether there are any."""
    listens = False
    for descriptor in DESCRIPTORS.iterdir():
        with borrowed(descriptor) as found:
            if found is None or found.getsockname()[1] != port:
                continue
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                listens = True
                if not found.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                    found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE.encode())
            else:
                _drop_if_foreign(found)
    return listens


def _drop_if_foreign(connection: socket.socket) -> None:
    """Drop a peer that connected in the moment before the socket was tied."""
    with suppress(OSError):
        peer = connection.getpeername()[0].removeprefix("::ffff:")
        if not ipaddress.ip_address(peer).is_loopback:
            connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def borrowed(descriptor: Path) -> Iterator[socket.socket | None]:
    """Yield a duplicate of the descriptor, if it is an internet socket."""
    copy = None
    with suppress(OSError):
        if str(descriptor.readlink()).startswith("socket:"):
            copy = socket.socket(fileno=os.dup(int(descriptor.name)))
    try:
        yield copy if copy and copy.family in (socket.AF_INET, socket.AF_INET6) else None
    finally:
        if copy:
            copy.close()
