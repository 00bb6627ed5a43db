"""Show the findings, in the terminal and as a page."""
