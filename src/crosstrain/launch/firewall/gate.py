"""Hold each `listen` call of an agent's worker until its socket is kept to the run's machines.

Seccomp stops the calling thread and tells the agent, so no socket is ever open to others. That
holds for every library in the worker, and for sockets that it opens in mid-run, as NCCL does.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread

from crosstrain import events
from crosstrain.launch.firewall import steering
from crosstrain.launch.firewall.peers import Network, cannot_admit
from crosstrain.launch.firewall.steering import IF_EQUAL, LOAD_WORD, RETURN

_LIBC = ctypes.CDLL(None, use_errno=True)
# Each processor's number in seccomp, and those of its `seccomp` and `listen` calls.
_PROCESSORS = {"x86_64": (0xC000003E, 317, 50), "aarch64": (0xC00000B7, 277, 201)}
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
# Without the second, older kernels would slow a filtered process with further mitigations.
_NEW_LISTENER, _SPEC_ALLOW = 8, 4
_NOTIFY, _ALLOW, _CONTINUE = 0x7FC00000, 0x7FFF0000, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CALL, _ANSWER = struct.Struct("QI20xi44x"), struct.Struct("QqiI")


def install_gate(peers: Callable[[], Collection[Network]]) -> bool:
    """Gate this thread and the processes that it starts. False if the system does not allow it."""
    if sys.platform != "linux" or platform.machine() not in _PROCESSORS:
        return False
    calls: Future[int] = Future()
    # First, since a thread that is started later would be held at its own gate.
    Thread(target=_serve, args=(calls, peers), daemon=True).start()
    try:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            os.close(_copy_descriptor(child.pid, 0))
        calls.set_result(_hold_listen_calls())
    except OSError:
        calls.set_result(-1)
    return calls.result() >= 0


def _hold_listen_calls() -> int:
    processor, seccomp, listen = _PROCESSORS[platform.machine()]
    program = [
        *((LOAD_WORD, 0, 0, 4), (IF_EQUAL, 0, 3, processor)),
        *((LOAD_WORD, 0, 0, 0), (IF_EQUAL, 0, 1, listen)),
        *((RETURN, 0, 0, _NOTIFY), (RETURN, 0, 0, _ALLOW)),
    ]
    _LIBC.prctl(*map(ctypes.c_long, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    with steering.assembled(program) as code:
        return _system_call(seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _SPEC_ALLOW, code)


def _serve(calls: Future[int], peers: Callable[[], Collection[Network]]) -> None:
    decoys: dict[object, socket.socket] = {}
    while calls.result() >= 0:
        # Either request fails if its caller has been interrupted meanwhile.
        with suppress(FileNotFoundError, InterruptedError):
            fcntl.ioctl(calls.result(), _RECEIVE, call := bytearray(_CALL.size))
            number, thread, descriptor = _CALL.unpack(call)
            answer = _ANSWER.pack(number, 0, 0, _CONTINUE)
            try:
                with socket.socket(fileno=_copy_descriptor(thread, descriptor)) as listener:
                    _keep_to(peers, listener, decoys)
            except OSError as error:
                events.error(str(cannot_admit(error)))
                answer = _ANSWER.pack(number, 0, -errno.EACCES, 0)
            fcntl.ioctl(calls.result(), _SEND, answer)


def _keep_to(
    peers: Callable[[], Collection[Network]],
    listener: socket.socket,
    decoys: dict[object, socket.socket],
) -> None:
    if not steering.is_tcp(listener):
        return
    if not listener.getsockname()[1]:
        listener.bind(listener.getsockname())
    if (address := listener.getsockname()) in decoys:
        steering.share_port(listener)
    else:
        decoys[address] = steering.divert_non_peers(listener, peers())


def _copy_descriptor(thread: int, descriptor: int) -> int:
    (process,) = re.findall(rb"(?m)^Tgid:\s*(\d+)", Path(f"/proc/{thread}/status").read_bytes())
    handle = _system_call(_PIDFD_OPEN, int(process), 0)
    try:
        return _system_call(_PIDFD_GETFD, handle, descriptor, 0)
    finally:
        os.close(handle)


def _system_call(*arguments: int | bytes) -> int:
    result = _LIBC.syscall(*(x if isinstance(x, bytes) else ctypes.c_long(x) for x in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
