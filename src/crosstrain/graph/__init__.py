"""A model as a graph of operations. It knows no framework, study or dataset."""

# These declare the high-level operations that a stored graph may hold.
from crosstrain.graph import ctc, functions, ordering, recurrent, sampling, special, windows

__all__ = ["ctc", "functions", "ordering", "recurrent", "sampling", "special", "windows"]
