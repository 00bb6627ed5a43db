"""Train one study on several frameworks and compare them.

The public surface is the command line, the study file and the result files. Nothing importable
from this package is public.
"""

__version__ = "0.3.0"
