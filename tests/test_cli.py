import os
import re
import socket
import subprocess
import sys

import pytest
from harness.support import TOOLS, crosstrain, run, tiny_study, write_npz, write_study

from crosstrain.cli import build_parser, main

COMMANDS = next(action.choices for action in build_parser()._actions if action.choices)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit) as caught:
        main([command, "--help"])
    assert caught.value.code == 0
    assert f"crosstrain {command}" in capsys.readouterr().out.partition("example:")[2]


def test_the_commands_that_crosstrain_starts_for_itself_are_not_listed():
    listed = set(re.findall(r"(?m)^    (\w+)", build_parser().format_help()))
    assert set(COMMANDS) - listed == {"side", "stage", "worker", "tracker"}


def test_help_imports_no_library_so_that_it_answers_at_once(tmp_path):
    script = (
        "import sys; before = set(sys.modules)\n"
        "from crosstrain.cli import build_parser; build_parser()\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    imported = run([sys.executable, "-c", script], cwd=tmp_path).stdout.split()
    assert set(imported) - sys.stdlib_module_names == {"crosstrain"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "error: absent.yaml: No such file"),
        (["run", "broken.yaml"], "error: broken.yaml: line 2: "),
        (["run", "broken.yaml", "--set", "epochs"], "expected KEY=VALUE"),
        (["clean", "--everything"], "unrecognized arguments: --everything"),
    ],
)
def test_a_failure_is_a_message_and_a_status(tmp_path, arguments, message):
    (tmp_path / "broken.yaml").write_text("name: a\nname: b\n")
    output = crosstrain(*arguments, cwd=tmp_path, succeeds=False).stdout
    assert message in output
    assert "Traceback" not in output


def test_clean_deletes_only_its_own_parts_of_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path))
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/file").write_bytes(bytes(2000))
    (tmp_path / "thesis.tex").touch()
    assert main(["clean"]) == 0
    assert "2.0 kB" in capsys.readouterr().out
    assert (tmp_path / "downloads/file").exists()
    assert main(["clean", "--cache"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_line_is_one_write_so_that_no_job_prints_inside_it(tmp_path):
    write_npz(tmp_path / "data.npz")
    write_study(tmp_path, tiny_study())
    # This kind of socket keeps each write apart.
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        command = [TOOLS / "crosstrain", "run", "study.yaml", "--dry-run", "--verbose"]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=theirs, stderr=theirs):
            theirs.close()
            writes = list(iter(lambda: ours.recv(1 << 20), b""))
    assert b"Building DAG of jobs...\n" in writes
