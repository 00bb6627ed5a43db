"""The study file, typed and validated."""
