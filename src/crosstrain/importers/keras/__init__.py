"""The importer of Keras models."""
