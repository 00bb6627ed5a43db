"""Prepare every function of a file, in its framework's environment: `prepare_all.py FILE.py`.

One process serves them all, since a framework takes seconds to import.
"""

import json
import sys
from pathlib import Path

from crosstrain.errors import CrosstrainError
from crosstrain.importers.datasets import prepare_called
from crosstrain.study.datasets import Dataset

errors = {}
for name, (function, options) in json.loads(Path("cases.json").read_text()).items():
    try:
        prepare_called(Dataset(call=f"{sys.argv[1]}:{function}", **options), Path(name).absolute())
    except CrosstrainError as error:
        errors[name] = str(error)
frameworks = [name for name in ("torch", "tensorflow", "paddle", "jax") if name in sys.modules]
Path("outcome.json").write_text(json.dumps({"errors": errors, "frameworks": frameworks}))
