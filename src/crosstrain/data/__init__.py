"""One reader for each data source, and the prepared cache that they fill."""
