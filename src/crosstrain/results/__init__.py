"""The records that a study stores, and their places in its results folder."""
