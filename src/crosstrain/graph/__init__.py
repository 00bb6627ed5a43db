"""A model as a graph of operations. It knows no framework, study or dataset."""
