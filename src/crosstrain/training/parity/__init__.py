"""Prove that two frameworks compute the same thing. docs/parity.md gives the method."""
