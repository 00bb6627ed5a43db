"""Let only a run's own machines connect to its workers, with no privilege.

The frameworks' servers listen on every interface, and none checks who connects. `peers` says who
may, and `steering` keeps all others from a socket. The `gate` applies that before a socket listens.
On a system that has no gate, the `watch` applies it just after.
"""
