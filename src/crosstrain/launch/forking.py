"""Fork servers: a local invocation imports once, and forks each job and each worker from that.

A short run is mostly imports. A server never computes, so each child starts as a new process
would, and shares nothing with another that it can change. Each job loads this, so it is light.
"""

import atexit
import ctypes
import gc
import hashlib
import json
import mmap
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from crosstrain.bundle import OWN_COMMAND
from crosstrain.events import CHANNEL_VARIABLE
from crosstrain.locks import locked
from crosstrain.scratch import is_abandoned, remove_abandoned, scratch_folder

FOLDER_VARIABLE = "CROSSTRAIN_FORK_SERVERS"
JOBS = "jobs"
IDLE_S = 60.0
"""A server that has had no child for this long gives its memory back."""
_PR_SET_CHILD_SUBREAPER = 36
_LARGEST_REQUEST = 2**20
_PAGES_A_FAULT = 8


def allow_fork_servers() -> None:
    """Let the jobs that this process starts use fork servers, which end when it does."""
    if sys.platform != "linux":
        return
    stack = ExitStack()
    folder = stack.enter_context(scratch_folder())
    os.environ[FOLDER_VARIABLE] = str(folder)
    # A server outlives the job that started it, and must stay in this process's tree.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    stack.callback(_dismiss, folder)
    atexit.register(stack.close)


def _dismiss(folder: Path) -> None:
    for address in folder.glob("*.socket"):
        with suppress(OSError), _socket() as connection:
            connection.settimeout(2)
            connection.connect(str(address))
            connection.send(b"null")
            if pid := int(connection.recv(32) or 0):
                os.waitpid(pid, 0)


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Forked:
    """A stand-in for the `Popen` of a process that a server has forked."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self.pid = connection, int(connection.recv(32))

    def wait(self) -> int:
        with suppress(OSError, ValueError):
            # The message is left in place, since two threads may wait.
            return int(self._connection.recv(32, socket.MSG_PEEK))
        # The server is gone, and the kernel has killed its children.
        return -signal.SIGKILL

    def poll(self) -> int | None:
        return self.wait() if select.select([self._connection], [], [], 0)[0] else None

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def _send(self, number: signal.Signals) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


@dataclass(frozen=True)
class ForkServer:
    start: Sequence[str]
    """The command that starts crosstrain in the right environment."""
    loads: str
    """A backend's name, or JOBS."""
    cores: Sequence[int]
    conditions: Mapping[str, str]
    """A library reads these variables as it loads, so other values need another server."""

    def fork(
        self, arguments: Sequence[str], variables: Mapping[str, str], descriptors: Sequence[int]
    ) -> Forked | None:
        """The descriptors are the child's stdout and stderr, then any for its events and lock."""
        if FOLDER_VARIABLE not in os.environ:
            return None
        cores = list(self.cores or os.sched_getaffinity(0))
        identity = repr((self.start, self.loads, len(cores), sorted(self.conditions.items())))
        name = hashlib.sha256(identity.encode()).hexdigest()[:12]
        address = Path(os.environ[FOLDER_VARIABLE], f"{name}.socket")
        request = [list(arguments), dict(variables), cores, str(Path.cwd())]
        # Without a server the caller starts a new process, which shows any fault in its imports.
        with suppress(OSError, ValueError):
            if address.parent.exists():
                connection = self._connect(address, variables, cores)
                socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
                return Forked(connection)
        return None

    def _connect(
        self, address: Path, variables: Mapping[str, str], cores: list[int]
    ) -> socket.socket:
        connection = _socket()
        with locked(address):
            if connection.connect_ex(str(address)):
                address.unlink(missing_ok=True)
                with _socket() as listener:
                    listener.bind(str(address))
                    listener.listen()
                    options = [f"--serve={self.loads}", "--cores", *map(str, cores)]
                    subprocess.Popen(
                        [*self.start, "worker", str(address), *options],
                        env=variables,
                        stdin=listener.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                    )
                    connection.connect(str(address))
        return connection


def run_forked(arguments: Sequence[str]) -> int | None:
    """Have a server run this command, and return its status. None means that there is none."""
    child = ForkServer(OWN_COMMAND, JOBS, (), {}).fork(arguments, os.environ, (1, 2))
    if child is None:
        return None
    # A terminal's Ctrl-C reaches the child by itself.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return status if (status := child.wait()) >= 0 else 128 - status


def serve(address: Path, preload: Callable[[], None], main: Callable[[list[str]], int]) -> None:
    """Fork a child for each request to the socket that is this process's input."""
    given = dict(os.environ)
    preload()
    # A collection in a child would touch, and so copy, every page of these objects.
    gc.freeze()
    listener, (woken, wake) = socket.socket(fileno=os.dup(0)), socket.socketpair()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    # A signal to the whole group is for the children, whose ends this has to report.
    numbers = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    children: dict[socket.socket, int] = {}
    pages = list(_resident_library_pages())
    idle_until = time.monotonic() + IDLE_S
    while children or (time.monotonic() < idle_until and _has_owner(address.parent)):
        for ready in select.select([listener, woken, *children], [], [], 0.5)[0]:
            if ready is woken:
                woken.recv(4096)
            elif ready in children:
                # Its job has ended.
                os.kill(children[ready], signal.SIGKILL)
            else:
                connection, _ = listener.accept()
                request, descriptors, *_ = socket.recv_fds(connection, _LARGEST_REQUEST, 4)
                if not descriptors:
                    with connection, suppress(OSError):
                        connection.send(b"0" if children else b"%d" % os.getpid())
                    if request and not children:
                        return
                    continue
                if not (pid := os.fork()):
                    signal.set_wakeup_fd(-1)
                    for number, handler in handlers.items():
                        signal.signal(number, handler)
                    for each in (listener, woken, wake, connection, *children):
                        each.close()
                    for page in pages:
                        ctypes.string_at(page, 1)
                    _run_child(main, _as_requested(request, descriptors, given))
                children[connection] = pid
                for descriptor in descriptors:
                    os.close(descriptor)
                with suppress(OSError):
                    connection.send(b"%d" % pid)
        for connection, pid in list(children.items()):
            idle_until = time.monotonic() + IDLE_S
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                del children[connection]
                with connection, suppress(OSError):
                    connection.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))


def _resident_library_pages() -> Iterator[int]:
    """List pages that a fork drops from the resident size. A child reads them for a true peak."""
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if found := re.match(rb"(\w+)-(\w+) r[^/]*/", line):
                first, last = (int(each, 16) // mmap.PAGESIZE for each in found.groups())
                entries = os.pread(pagemap.fileno(), 8 * (last - first), 8 * first)
                present = [page for page, top in enumerate(entries[7::8], first) if top >> 7]
                # The kernel maps a page's neighbours with it.
                yield from (page * mmap.PAGESIZE for page in present[::_PAGES_A_FAULT])


def _has_owner(folder: Path) -> bool:
    if is_abandoned(folder):
        remove_abandoned()
    return folder.exists() and not is_abandoned(folder)


def _as_requested(
    request: bytes, descriptors: Sequence[int], given: Mapping[str, str]
) -> list[str]:
    """Take on what a new process would have been given, and return its arguments."""
    arguments, variables, cores, directory = json.loads(request)
    for stream, descriptor in zip((1, 2), descriptors, strict=False):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    os.chdir(directory)
    os.sched_setaffinity(0, cores)
    # What a framework set while it loaded stays, as it would in a new process.
    for name in given.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - given.items())
    if len(descriptors) > 2:
        os.environ[CHANNEL_VARIABLE] = str(descriptors[2])
    return [*arguments, f"--parent={os.getppid()}"]


def _run_child(main: Callable[[list[str]], int], arguments: list[str]) -> NoReturn:
    status = 1
    try:
        status = main(arguments)
        sys.stdout.flush()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
