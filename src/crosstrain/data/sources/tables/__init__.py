"""Tables of examples: CSV, JSON Lines and Parquet."""
