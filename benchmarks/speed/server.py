"""Import one framework, then run each request in a new forked process.

Importing takes longer than a measurement does. Each line of input is a request in JSON, and each
line of output is that request's exit status.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

entry, *imports = sys.argv[1:]
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
for name in imports:
    importlib.import_module(name)
measure = importlib.import_module(entry).measure
print("ready", file=replies)

for line in sys.stdin:
    request = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)
        continue
    try:
        Path(request["answer"]).write_text(json.dumps(measure(request)))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
