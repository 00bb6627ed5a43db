"""The analysis as sentences, tables, figures, JSON and one HTML page."""
