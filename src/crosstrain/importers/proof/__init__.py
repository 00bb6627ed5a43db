"""Prove that an import computes what its original does. docs/proof.md gives the method."""
