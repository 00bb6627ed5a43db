"""Models with no framework: names, shapes, FLOPs, initial weights and weight files."""
