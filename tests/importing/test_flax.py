"""Flax models as users write them: proofs, refusals, and a study from import to export."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness.backends import Target, run_script
from harness.support import crosstrain, read_rows, run, tiny_study, write_npz, write_study
from harness.trained_run import python_of

from crosstrain.bundle import import_lock

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("import-flax")]
HERE = Path(__file__).parent
ORIGINAL = HERE / "originals/in_flax.py"
# Each sound model, with the operations that must stay whole in its graph.
WHOLE = {
    "Convolutional": "conv2d conv_transpose batch_norm_training group_norm max_pool avg_pool "
    "global_avg_pool gelu silu relu dropout linear",
    "Residual": "conv2d batch_norm_training dropout",
    "OtherRanks": "conv1d conv3d max_pool3d conv_transpose",
    "Transformer": "take attention layer_norm rms_norm softmax",
    "Attending": "attention",
    "RecurrentLinen": "lstm gru rnn",
    "RecurrentNnx": "lstm gru",
    "elementwise": "softplus mish relu6 hard_swish",
    "arranging": "top_k cumsum cumprod interpolate log_softmax",
    "indexing": "gather scatter_add",
    "flat_graphs": "gather scatter_add",
    "with_losses": "batch_sum",
    "with_ctc": "ctc_loss",
    **dict.fromkeys(("Transformed", "SharedKey", "Stateful", "Spectral", "bound"), "linear"),
    "true_gradient": "power",
}
# Each refused model, with a piece of each line at fault, or a name, and the cause there.
REFUSED = {
    "Unsupported": {
        "special.digamma": "digamma",
        "lax.while_loop": "while: control flow that depends on the data",
        "random.randint": "randint: only uniform, normal and Bernoulli draws",
        "dtype=jnp.bfloat16": "convert_element_type: it casts to 16 bits",
    },
    "false_gradient": {"@jax.custom_vjp\ndef clipping": "clipping: a hand-written backward pass"},
    "branching": {"if x.sum() > 0": "control flow that depends on the data"},
    "ReusedKey": {"jax.random.uniform(key": "a random draw: another draw has the same key"},
}
IMPURE = {
    "drawing_on_the_host": "it draws from Python's or NumPy's generator",
    "Counting": "self.calls: this changes as the model runs",
    "Remembering": "last: the model replaces this array as it runs",
    "FromData": "centre: the model sets it from its first batch",
    "not_a_module": "not an nnx.Module or a linen.Module",
}


def place_of(code):
    return f"in_flax.py:{ORIGINAL.read_text().partition(code)[0].count(chr(10)) + 1}"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    file = tmp_path_factory.mktemp("flax") / "found.json"
    how = {"cwd": ORIGINAL.parent, "lock": import_lock("jax")}
    run_script(Target("jax"), HERE / "flax_worker.py", ORIGINAL.name, file, **how)
    return json.loads(file.read_text())


@pytest.mark.parametrize("name", WHOLE)
def test_the_graph_is_proven_and_keeps_its_operations_whole(checked, name):
    assert "problem" not in checked[name], checked[name]
    assert set(WHOLE[name].split()) <= set(checked[name]["ops"])


def test_only_work_across_examples_keeps_a_batch_from_being_divided(checked):
    assert [name for name in WHOLE if checked[name]["mixes"]] == ["Attending", "flat_graphs"]


def test_nodes_know_their_modules_lines_and_casts(checked):
    assert checked["Convolutional"]["classes"]["net.up"] == "ConvTranspose"
    assert place_of("x = self.up(") in checked["Convolutional"]["lines"]
    assert checked["Residual"]["classes"]["net.Block_0.BatchNorm_0"] == "BatchNorm"
    assert checked["Residual"]["float32"] == ["tanh"]


def test_tied_frozen_and_changing_tensors_are_told_apart(checked):
    assert sorted(checked["Transformed"]["trainable"]) == [
        *("one.linear.bias", "one.linear.kernel", "stack.linear.bias", "stack.linear.kernel"),
        "tied.linear.bias",
    ]
    assert checked["Transformed"]["updates"] == []
    assert checked["Stateful"]["updates"] == ["average", "steps"]
    assert "calls" in checked["Spectral"]["updates"]
    assert "auxiliary.kernel" in checked["Residual"]["trainable"]


def test_each_key_is_one_draw_and_a_fixed_key_is_none(checked):
    assert checked["SharedKey"]["draws"] == [1, 1]
    # Five dropouts that count, two draws for the normal noise, and one for the uniform.
    assert checked["Transformed"]["draws"] == [8, 3]
    assert checked["Transformer"]["draws"] == [1, 0]


@pytest.mark.parametrize("name", REFUSED)
def test_every_refusal_is_listed_with_its_line(checked, name):
    for code, cause in REFUSED[name].items():
        assert f"{place_of(code)}: {cause}" in checked[name]["problem"]


@pytest.mark.parametrize("name", IMPURE)
def test_what_no_graph_can_hold_is_refused_by_name(checked, name):
    assert IMPURE[name] in checked[name]["problem"]


LOSS = """
import optax

def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
"""
# This loads the trained weights into the user's own classes, with nothing of crosstrain.
BACK = """
import in_flax, numpy as np, optax
from flax import nnx, serialization
data = np.load("data.npz")
x, y = data["x_test"] / np.float32(255), data["y_test"]

def read(name):
    return serialization.msgpack_restore(open(f"{name}/backbone.msgpack", "rb").read())

model = in_flax.Convolutional(rngs=nnx.Rngs(5))
state = nnx.state(model)
nnx.replace_by_pure_dict(state, read("nnx"))
nnx.update(model, state)
model.eval()
for logits in model(x), in_flax.Residual().apply(read("linen"), x, train=False):
    print(optax.softmax_cross_entropy_with_integer_labels(logits, y).mean())
"""


def test_a_study_trains_audits_and_gives_the_weights_back(tmp_path):
    shutil.copy(ORIGINAL, tmp_path)
    (tmp_path / "own.py").write_text(LOSS)
    write_npz(tmp_path / "data.npz", train=32, test=16, shape=(8, 8, 3))
    study = tiny_study(["jax"], execution={"preset": "stock", "threads": 1})
    base, typed = study["experiments"].pop("base"), study["models"].pop("net")
    for name, call in (("nnx", "Convolutional"), ("linen", "Residual")):
        study["models"][name] = {"layers": [{"flax": {"call": f"in_flax.py:{call}"}}]}
    study["models"]["typed"] = typed
    study["experiments"] = {name: base | {"model": name} for name in study["models"]}
    study["experiments"]["typed"]["loss"] = {"call": "own.py:loss", "targets": ["label"]}
    study["experiments"]["mixed"] = base | {"model": "linen", "precision": "mixed_bfloat16"}
    write_study(tmp_path, study)
    crosstrain("run", "study.yaml", "--cores", "1", cwd=tmp_path)

    results = tmp_path / "results/tiny"
    rows = {row["experiment"]: row for row in read_rows(results / "runs.csv")}
    assert {row["status"] for row in rows.values()} == {"ok"} and len(rows) == 4
    folders = {name: results / "runs" / name / "jax/seed0" for name in rows}
    full, mixed = (read_rows(folders[n] / "steps.csv")[0]["loss"] for n in ("linen", "mixed"))
    assert full != mixed and float(mixed) == pytest.approx(float(full), rel=0.02)
    for name in ("nnx", "linen"):
        crosstrain("export", folders[name], "--original", "-o", name, cwd=tmp_path)
    losses = run([python_of("jax-import"), "-c", BACK], cwd=tmp_path).stdout.split()
    expected = [float(rows[name]["test_loss"]) for name in ("nnx", "linen")]
    np.testing.assert_allclose(np.float64(losses), expected, rtol=1e-5)
    assert re.search(
        r"up\s+ConvTranspose", crosstrain("inspect", "study.yaml", cwd=tmp_path).stdout
    )


def test_the_models_own_code_is_timed_beside_its_import(tmp_path):
    shutil.copy(ORIGINAL, tmp_path)
    write_npz(tmp_path / "data.npz", shape=(2, 2, 1))
    layers = ["flatten", {"flax": {"call": "in_flax.py:Layer"}}, {"dense": {"units": "classes"}}]
    study = tiny_study(["jax"], layers=layers, execution={"preset": "stock", "threads": 1})
    write_study(tmp_path, study | {"timing": {"budget": 0.1}})
    crosstrain("run", "study.yaml", "--cores", "1", cwd=tmp_path)
    rows = read_rows(tmp_path / "results/tiny/timing.csv")
    assert {row["framework"] for row in rows} == {"jax", "original"}
