from contextlib import closing

from crosstrain.files import write_atomically
from crosstrain.pipeline.code import Code, stage_modules
from crosstrain.tracking.following import GrowingTable


def test_each_row_is_given_once_whatever_happens_to_the_file(tmp_path):
    path = tmp_path / "steps.csv"
    with closing(GrowingTable(path)) as table:

        def losses():
            return [row["loss"] for row in table.new_rows()]

        assert losses() == []
        path.write_text("step,loss\n0,2.5\n1,2.")
        assert losses() == ["2.5"]
        with path.open("a") as file:
            file.write("25\n")
        assert losses() == ["2.25"]
        write_atomically(path, "step,loss\n0,2.5\n1,2.25\n2,nan\n")
        assert losses() == ["nan"]
        assert losses() == []


def test_no_tracker_code_is_in_a_runs_digest():
    modules = Code().closure(stage_modules("train", "paddle"))
    assert "training.loop" in modules
    assert [name for name in modules if "track" in name] == []
