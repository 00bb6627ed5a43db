"""Turn a mismatch into a place and a cause."""
