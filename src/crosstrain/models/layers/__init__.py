"""The layers that a study can name. Each is one class, with its options and its `build`."""
