"""Read the user's own dataset into prepared fields.

It runs in the user's environment, and imports no framework that their code has not.
"""

from crosstrain.importers.datasets.reading import prepare_called

__all__ = ["prepare_called"]
