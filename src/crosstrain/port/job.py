"""The work that `port` does in a framework's process: write a port, or run its test."""

import runpy
import sys
import traceback
from pathlib import Path

from crosstrain import events
from crosstrain.diff.sides import Input, Side
from crosstrain.files import write_atomically
from crosstrain.port.source.run_files import RunSpec
from crosstrain.port.summary import LOSS_TEST, TEST, TargetName
from crosstrain.results.records import Record


class WriteJob(Record):
    source: Side | RunSpec
    inputs: tuple[Input, ...]
    target: TargetName
    folder: Path
    summary: Path
    fixed_because: str = ""

    def run(self) -> None:
        from crosstrain.port.writing import Porter

        events.status("making the source")
        if isinstance(self.source, Side):
            from crosstrain.port.source.side import SideSource

            porter = Porter(SideSource(self.source, self.inputs), self.target, self.fixed_because)
            summary = porter.write(porter.port(), self.folder)
        else:
            from crosstrain.port.source.run import write_run

            summary = write_run(self.source, self.target, self.fixed_because, self.folder)
        write_atomically(self.summary, summary.model_dump_json())


class Failures(Record):
    tests: dict[str, str]
    """What each test that failed has said."""


class TestJob(Record):
    port: Path
    failures: Path

    def run(self) -> None:
        events.status("running its test")
        sys.path.insert(0, str(self.port))
        sys.dont_write_bytecode, found = True, {}
        files = filter(Path.exists, (self.port / TEST, self.port / LOSS_TEST))
        for name, test in (each for file in files for each in runpy.run_path(str(file)).items()):
            try:
                if name.startswith("test_"):
                    test()
            except AssertionError as error:
                found[name] = str(error)
            except Exception as error:  # The port may fail in any way.
                frames = traceback.extract_tb(error.__traceback__)
                own = [each for each in frames if Path(each.filename).parent == self.port][-1]
                found[name] = (
                    f"{Path(own.filename).name}:{own.lineno}: {type(error).__name__}: {error}"
                )
        write_atomically(self.failures, Failures(tests=found).model_dump_json())
