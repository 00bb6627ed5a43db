"""The standard streams, which Snakemake and all its jobs share."""

import io
import sys


def write_whole_lines() -> None:
    """Under PYTHONUNBUFFERED a line and its end are two writes, and another job's come between."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
