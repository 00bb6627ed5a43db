"""List the paths that this process opens or looks for, whether from Python or from compiled code.

A seccomp filter, which needs no privilege, has Linux pass each such system call to a listener
before it runs. The listener is this file, run as a script: a thread would wait for ever for the
interpreter's lock, which compiled code holds while it opens a file.
"""

import ctypes
import fcntl
import json
import os
import platform
import select
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple


class _Architecture(NamedTuple):
    audit_code: int
    seccomp: int
    calls: dict[int, str]


_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000003E,
        317,
        {2: "open", 4: "stat", 6: "lstat", 21: "access", 257: "openat", 262: "fstatat"}
        | {269: "faccessat", 332: "statx", 437: "openat2", 439: "faccessat2"},
    ),
    "aarch64": _Architecture(
        0xC00000B7,
        277,
        {48: "faccessat", 56: "openat", 79: "fstatat", 291: "statx", 437: "openat2"}
        | {439: "faccessat2"},
    ),
}
_WITHOUT_FOLDER = ("open", "stat", "lstat", "access")
# From linux/prctl.h, linux/filter.h and linux/seccomp.h.
_SET_NO_NEW_PRIVS, _SET_PTRACER, _SET_MODE_FILTER = 38, 0x59616D61, 1
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _CONTINUE = 0x7FFF0000, 0x7FC00000, 1
_TSYNC, _SPEC_ALLOW, _NEW_LISTENER, _TSYNC_ESRCH = 1, 4, 8, 16
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PATH_MAX, _CHUNK = -100, 4096, 1 << 16


class Access(NamedTuple):
    folder: str
    """A relative `path` starts from this one."""
    path: str
    is_open: bool
    is_write: bool
    existed: bool


class Log:
    """The accesses since the filter was installed. A filter stays until its process ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.is_complete = True
        """False once it has shown a call whose path the listener was not allowed to read."""

    @property
    def end(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def since(self, start: int) -> list[Access]:
        return list(dict.fromkeys(self.each_since(start)))

    def each_since(self, start: int) -> Iterator[Access]:
        end, rest = self.end, b""
        for offset in range(start, end, _CHUNK):
            chunk = os.pread(self._file.fileno(), min(_CHUNK, end - offset), offset)
            *lines, rest = (rest + chunk).split(b"\n")
            self.is_complete &= all(lines)
            yield from (Access(*json.loads(line)) for line in lines if line)


@cache
def access_log() -> Log | None:
    """Start listening. Give None where that cannot be done, as before Linux 5.7."""
    if sys.platform != "linux" or not (machine := _ARCHITECTURES.get(platform.machine())):
        return None
    file, (ours, theirs) = tempfile.TemporaryFile(), socket.socketpair()  # noqa: SIM115
    with theirs:
        # It starts first, so as not to inherit the filter, and apart, so as to outlive a Ctrl-C.
        listener = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            stdin=theirs.fileno(),
            stdout=file,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    libc, zeros = ctypes.CDLL(None), [ctypes.c_ulong(0)] * 3
    admit = partial(libc.prctl, _SET_PTRACER, ctypes.c_ulong(listener.pid), *zeros)
    admit()
    # A loader's workers inherit the filter, but not the listener's leave to read their memory.
    os.register_at_fork(after_in_child=admit)
    libc.prctl(_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), *zeros)
    code = ctypes.create_string_buffer(instructions := _filter(machine))
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
    flags = _TSYNC | _SPEC_ALLOW | _NEW_LISTENER | _TSYNC_ESRCH
    if (
        not ours.recv(1)
        or (notices := libc.syscall(machine.seccomp, _SET_MODE_FILTER, flags, program)) < 0
    ):
        ours.close()
        return None
    socket.send_fds(ours, [b"."], [notices])
    os.close(notices)
    # The listener ends when this closes, and the filter would then fail every call.
    ours.detach()
    # A trial, since the listener may be forbidden to read this process's memory.
    Path(__file__).exists()
    return log if (log := Log(file)).since(0) else None


def _filter(machine: _Architecture) -> bytes:
    count = len(machine.calls)
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, count + 1, machine.audit_code), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, count - n, 0, call) for n, call in enumerate(machine.calls)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    return b"".join(struct.pack("HBBI", *step) for step in steps)


def _listen() -> None:
    connection, calls = socket.socket(fileno=0), _ARCHITECTURES[platform.machine()].calls
    connection.send(b".")
    for notices in socket.recv_fds(connection, 1, 1)[1]:
        while connection.fileno() not in select.select([connection.fileno(), notices], [], [])[0]:
            # Either call fails if a signal has interrupted the caller meanwhile.
            with suppress(OSError):
                notice = fcntl.ioctl(notices, _RECEIVE, bytes(_NOTIFICATION.size))
                number, thread, _, call, _, _, *arguments = _NOTIFICATION.unpack(notice)
                with suppress(OSError, OverflowError):
                    os.write(1, _line(thread, calls[call], arguments))
                fcntl.ioctl(notices, _SEND, _RESPONSE.pack(number, 0, 0, _CONTINUE))


def _line(thread: int, call: str, arguments: list[int]) -> bytes:
    try:
        access = _access(thread, call, arguments)
    except PermissionError:
        return b"\n"
    return json.dumps(access).encode() + b"\n" if access else b""


def _access(thread: int, call: str, arguments: list[int]) -> Access | None:
    folder, address, flags, *_ = [_AT_FDCWD, *arguments] if call in _WITHOUT_FOLDER else arguments
    with Path(f"/proc/{thread}/mem").open("rb", buffering=0) as memory:
        path = os.fsdecode(os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0])
    if not path:
        return None
    descriptor = ctypes.c_int(folder).value
    link = Path(f"/proc/{thread}", "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
    start = "/" if path.startswith("/") else str(link.readlink())
    is_write = call in ("open", "openat") and bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL))
    return Access(start, path, "open" in call, is_write, os.path.lexists(Path(start, path)))


if __name__ == "__main__":
    _listen()
