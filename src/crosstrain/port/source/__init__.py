"""Read a model: its calls at several sizes, its tensors, and its results."""
