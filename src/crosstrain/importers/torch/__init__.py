"""The importer of PyTorch models."""
