"""`crosstrain port`: write a model as code in another framework, and prove it."""

from pathlib import Path

_SNIPPETS = Path(__file__).parent / "targets" / "snippets"
TARGETS = tuple(sorted(each.stem.removeprefix("for_") for each in _SNIPPETS.glob("for_*.py")))
