"""`port` never overwrites what the user has written, and says what is wrong with a command."""

import pytest

from crosstrain.cli import main
from crosstrain.errors import CrosstrainError
from crosstrain.port.delivery import deliver
from crosstrain.port.syntax import identifier


def made(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def texts(folder):
    return {each.stem: each.read_text() for each in folder.glob("*.py")}


def test_a_port_replaces_an_untouched_one_and_keeps_other_files(tmp_path):
    deliver(made(tmp_path / "a", model="old", train="old", loss="old"), out := tmp_path / "out")
    (out / "notes.py").write_text("mine")
    (out / "loss.py").write_text("edited")
    deliver(made(tmp_path / "b", model="new"), out)
    assert texts(out) == {"model": "new", "notes": "mine", "loss": "edited"}


@pytest.mark.parametrize("was_ported", [True, False])
def test_nothing_is_written_if_one_file_is_the_users(was_ported, tmp_path):
    out = made(tmp_path / "out")
    if was_ported:
        deliver(made(tmp_path / "a", loss="old", model="old"), out)
    (out / "model.py").write_text("edited")
    before = texts(out)
    with pytest.raises(CrosstrainError, match=r"model\.py: changed since"):
        deliver(made(tmp_path / "b", loss="new", model="new"), out)
    assert texts(out) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py:Net --input 4 -o .", "nothing was overwritten"),
        ("model.py:Net --input 4 -o model.py/inside", "model.py is a file"),
        ("model.py:Net", "give --input"),
        ("model.py --input 4", "expected FILE.py:NAME"),
        ("net.pt --input 4", "it holds no code"),
        (". --input 4", "a run says that itself"),
    ],
)
def test_a_wrong_command_gets_its_cause(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("import torch")
    (tmp_path / "net.pt").touch()
    assert main(["port", *arguments.split(), "--to", "keras"]) == 1
    assert message in capsys.readouterr().err
    assert texts(tmp_path) == {"model": "import torch"}


@pytest.mark.parametrize(
    "name", ["class", "3x3", "", "a.b", '"); import os #', "a\nb", "x²", "None"]
)
def test_any_name_becomes_one_identifier(name):
    exec(f"{identifier(name, 'layer')} = 1", {}, found := {})
    assert list(found.values()) == [1]
