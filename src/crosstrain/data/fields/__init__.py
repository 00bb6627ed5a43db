"""Store examples of named fields, whatever their source."""
