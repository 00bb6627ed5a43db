"""The addresses from which a run's workers may connect to each other."""

import os
import socket
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network, ip_network

import psutil

from crosstrain.errors import CrosstrainError
from crosstrain.launch.rendezvous import Rendezvous

Network = IPv4Network | IPv6Network
NETWORKS_VARIABLE = "CROSSTRAIN_PEER_NETWORKS"
LOOPBACK_NETWORKS = ("127.0.0.0/8", "::1")


def announce_machine(rendezvous: Rendezvous, rank: int) -> None:
    """Post every address of this machine, since its routes may choose any as a source."""
    networks = (*LOOPBACK_NETWORKS, *_own_addresses(), *map(str, trusted_networks()))
    rendezvous.post("machine", rank, " ".join(networks))


def announced_networks(rendezvous: Rendezvous) -> set[Network]:
    return {ip_network(each) for each in " ".join(rendezvous.posted("machine").values()).split()}


def trusted_networks() -> set[Network]:
    """Return the networks that the user admits besides, as for a router that rewrites addresses."""
    written = os.environ.get(NETWORKS_VARIABLE, "").replace(",", " ").split()
    try:
        return {ip_network(each, strict=False) for each in written}
    except ValueError as error:
        raise CrosstrainError(
            f"{NETWORKS_VARIABLE}: {error}; write a list such as 10.1.0.0/16,fd00::/64"
        ) from None


def trusts_everyone() -> bool:
    return {ip_network("0.0.0.0/0"), ip_network("::/0")} <= trusted_networks()


def cannot_admit(error: OSError) -> CrosstrainError:
    return CrosstrainError(
        f"{socket.gethostname()} cannot keep a worker's port to the run's machines "
        f"({error.strerror}). If the run has hundreds of addresses, name their networks in "
        f"{NETWORKS_VARIABLE}. Behind a firewall of your own, 0.0.0.0/0,::/0 there admits all."
    )


def _own_addresses() -> Iterator[str]:
    for entries in psutil.net_if_addrs().values():
        found = [e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)]
        addresses = [each.partition("%")[0] for each in found]
        # A filter's size is limited, and a link-local address is used only for want of another.
        yield from [each for each in addresses if not each.startswith("fe80:")] or addresses
