"""For each framework, a table from an operation to its layer or its expression.

`snippets/` has the code that is printed as it stands, where a port needs it.
"""
