"""The command line, as `python -m crosstrain` or by this file's path.

Jobs start it by path, in environments and images that hold dependencies only. PYTHONPATH would not
do: the package's parent may be a site-packages full of other versions of those dependencies.
"""

import importlib.util
import sys
from pathlib import Path


def _import_the_package_around_this_file() -> None:
    spec = importlib.util.spec_from_file_location(
        "crosstrain", Path(__file__).parent / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules["crosstrain"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


if "crosstrain" not in sys.modules:
    _import_the_package_around_this_file()

if __name__ == "__main__":
    from crosstrain.cli import main

    sys.exit(main())
