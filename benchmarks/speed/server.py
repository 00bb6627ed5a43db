"""Import one framework, then start each request in a new forked process.

Importing takes longer than a launch does. Each line of input is a request in JSON.
"""

import importlib
import json
import os
import signal
import sys
import traceback

from turns import Turns

entry, *imports = sys.argv[1:]
for name in imports:
    importlib.import_module(name)
train = importlib.import_module(entry).train
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

for line in sys.stdin:
    if not os.fork():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        request = json.loads(line)
        try:
            train(request, Turns(request))
            print("it ran out of steps; lower --budget", file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
