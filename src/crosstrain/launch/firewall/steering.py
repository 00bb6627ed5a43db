"""Keep a listening socket to its peers, by steering every other connection to a decoy.

Linux lets sockets share a port, with a BPF program that chooses one for each new connection. A
plain socket filter would be simpler, but recent kernels allow that on TCP only with CAP_NET_ADMIN.
"""

import ctypes
import socket
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from ipaddress import collapse_addresses
from typing import Any

from crosstrain.launch.firewall.peers import Network

Instruction = tuple[int, int, int, int]
"""Classic BPF: the code, how many to skip if true, how many if false, and the operand."""
LOAD_WORD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
_LOAD_BYTE, _LOAD_STORED, _STORE, _AND, _JUMP = 0x30, 0x60, 0x02, 0x54, 0x05
_ALL_BITS = 2**32 - 1
_IP_HEADER = 2**32 - 0x100000
_SO_ATTACH_REUSEPORT_CBPF, _IP_MINTTL, _IPV6_MINHOPCOUNT = 51, 21, 73


def divert_non_peers(listener: socket.socket, peers: Collection[Network]) -> socket.socket:
    """Return the decoy, which must stay open. The listener is bound, and may already listen."""
    decoy = socket.socket(listener.family)
    try:
        if listener.family == socket.AF_INET6:
            only = listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
            decoy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only)
            decoy.setsockopt(socket.IPPROTO_IPV6, _IPV6_MINHOPCOUNT, 255)
        # It accepts nothing. With these limits it does not answer an ordinary packet either.
        decoy.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)
        decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        for each in (listener, decoy):
            share_port(each)
        decoy.bind(listener.getsockname())
        # Sockets on one port are numbered in the order in which they began to listen.
        places = (0, 1) if is_listening(listener) else (1, 0)
        decoy.listen(0)
        with assembled(_choice(peers, *places)) as program:
            decoy.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)
    except OSError:
        decoy.close()
        raise
    return decoy


def share_port(own: socket.socket) -> None:
    own.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


def is_tcp(own: socket.socket) -> bool:
    return own.family in (socket.AF_INET, socket.AF_INET6) and own.type == socket.SOCK_STREAM


def is_listening(own: socket.socket) -> bool:
    return bool(own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


@contextmanager
def assembled(program: Sequence[Instruction]) -> Iterator[bytes]:
    """Yield the kernel's `sock_fprog`, which points at memory that lasts for the block."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    yield struct.pack("HP", len(program), ctypes.addressof(code))


def _choice(peers: Collection[Network], listener: int, decoy: int) -> list[Instruction]:
    """Go by the packet's own IP version, so that an IPv6 socket's mapped peers count as IPv4."""
    four = _by_source([each for each in peers if each.version == 4], 12, 1, listener, decoy)
    six = _by_source([each for each in peers if each.version == 6], 8, 4, listener, decoy)
    version = [(_LOAD_BYTE, 0, 0, _IP_HEADER), (_AND, 0, 0, 0xF0), (IF_EQUAL, 1, 0, 0x40)]
    return [*version, (_JUMP, 0, 0, len(four)), *four, *six]


def _by_source(
    networks: list[Any], offset: int, words: int, listener: int, decoy: int
) -> list[Instruction]:
    program: list[Instruction] = []
    for word in range(words):
        program += [(LOAD_WORD, 0, 0, _IP_HEADER + offset + 4 * word), (_STORE, 0, 0, word)]
    for network in collapse_addresses(networks):
        values = struct.unpack(f"!{words}I", network.network_address.packed)
        masks = struct.unpack(f"!{words}I", network.netmask.packed)
        # Built from its end, so that each mismatch knows how much to skip.
        match: list[Instruction] = [(RETURN, 0, 0, listener)]
        for word, (value, mask) in enumerate(zip(values, masks, strict=True)):
            masked = [] if mask == _ALL_BITS else [(_AND, 0, 0, mask)]
            match = [(_LOAD_STORED, 0, 0, word), *masked, (IF_EQUAL, 0, len(match), value), *match]
        program += match
    return [*program, (RETURN, 0, 0, decoy)]
