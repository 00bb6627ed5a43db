"""Rewrite a source's traces into the program that a target's table can print."""
