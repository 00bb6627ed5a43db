"""Import a Flax model, of `nnx` or of `linen`, through its jaxpr."""
