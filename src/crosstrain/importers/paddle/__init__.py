"""The importer of Paddle models."""
