"""Print a program as classes, through a syntax tree."""
