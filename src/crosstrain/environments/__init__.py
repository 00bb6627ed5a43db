"""Locks, and the virtual environments and container images that are built from them."""
