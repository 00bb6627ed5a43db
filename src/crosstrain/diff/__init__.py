"""`crosstrain diff`: whether two models compute the same, and where they part.

A is recorded, and B is then held to the record. docs/diff.md describes the method.
"""
