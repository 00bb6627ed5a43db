"""Statistics, tables, plots and the HTML page, made from result files alone."""
