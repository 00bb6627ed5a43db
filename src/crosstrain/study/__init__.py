"""The study file, typed and validated, and the layout and formats of its results."""
