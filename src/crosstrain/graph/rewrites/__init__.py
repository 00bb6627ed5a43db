"""Passes that turn a graph into another, for a mode, a precision, a framework or speed."""
