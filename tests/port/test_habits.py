"""What people's models do beside stacking layers is kept, fixed with a note, or refused."""

import re
from pathlib import Path

import pytest
from harness.support import crosstrain, run
from harness.trained_run import python_of
from safetensors.numpy import load_file

MODELS = Path(__file__).parent / "models"
pytestmark = pytest.mark.slow


def port(source, model, target, folder, **how):
    name, *inputs = model.split()
    prefix = "torch:" if source == "transformers" else ""
    given = [f"{prefix}{MODELS}/habits_{source}.py:{name}", *(f"--input={each}" for each in inputs)]
    done = crosstrain("port", *given, "--to", target, cwd=folder, **how)
    return " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("source", "model", "target", "code"),
    [
        ("torch", "OddNames 4", "keras", r"self\.a_import_os = layers\.Dense"),
        ("torch", "Centred 4", "keras", r"self\.centre\.assign"),
        ("torch", "Rotary 6:ids=30", "flax", r"apply_rotary"),
        ("torch", "Translator 5:ids=20 7:ids=20", "paddle", r"training=True"),
        ("torch", "Volume 2x4x4x4", "paddle", r"nn\.Conv3D"),
        ("torch", "Upscaler 3x8x8", "keras", r"bilinear"),
        ("torch", "Experts 6:ids=20 6:ids=20", "keras", r"\[head\(x\) for head in self\.heads\]"),
        ("torch", "Experts 6:ids=20 6:ids=20", "paddle", r"ignored=0, smoothing=0\.1"),
        ("torch", "Experts 6:ids=20 6:ids=20", "flax", r"jnp\.put_along_axis"),
        ("torch", "Sentences 9:ids=6", "keras", r"for conv in self\.convs"),
        ("torch", "Sentences 9:ids=6", "paddle", r"first_max\(x, axis=1\)"),
        ("torch", "Stylist 3x6x6", "paddle", r"(?s)Sequential.*nn\.InstanceNorm2D"),
        ("torch", "Stylist 3x6x6", "keras", r"groups=-1"),
        ("torch", "Windows 3x6x6", "keras", r"self\.inner"),
        ("torch", "Gated 4", "torch", r"\.std\("),
        ("torch", "Gated 4", "keras", r"safe_sqrt\(sample_variance"),
        ("torch", "Gated 4", "paddle", r"safe_sqrt"),
        ("torch", "Gated 4", "flax", r"(?s)absolute.*safe_sqrt"),
        ("transformers", "llama 7:ids=6", "keras", r"query = apply_rotary\(query, cos, sin\)"),
        ("transformers", "t5 7:ids=6", "paddle", r"(?s)class T5Stack\(.*relative_attention_bias"),
        ("keras", "video 3x6x6x2", "torch", r"self\.time_distributed = nn\.Conv2d"),
        ("keras", "reduction 8x8x3", "paddle", r"nn\.AvgPool2D"),
        ("flax", "Attending 5x8", "torch", r"weights = self\.dropout\(scores\.softmax"),
        ("keras", "masked 7:ids=20", "torch", r"over_mask\(self\.bidirectional"),
        ("keras", "masked 7:ids=20", "paddle", r"could_use_cudnn = False"),
        ("keras", "masked 7:ids=20", "flax", r"over_mask\(self\.bidirectional"),
        ("keras", "signal 9x3", "torch", r"self\.time_distributed = nn\.Linear"),
        ("keras", "decoder 6", "torch", r"(?s)nn\.PReLU.*nn\.Upsample"),
        ("flax", "Compact 8x8x1", "paddle", r"nn\.Dropout\(0\.2\)"),
        ("flax", "Seeded 32", "torch", r"trunc_normal_|variance_scaling"),
    ],
)
def test_a_habit_is_kept(source, model, target, code, tmp_path):
    said = port(source, model, target, tmp_path)
    assert "Same: A and B compute the same" in said
    assert ("size is fixed" in said) == model.startswith(("t5", "Windows"))
    assert "trained weights" not in said
    assert re.search(code, (tmp_path / "ported/model.py").read_text("utf-8"))


def test_the_width_that_a_model_takes_reaches_all_its_classes(tmp_path):
    assert "Same: A and B" in port("transformers", "bert 7:ids=6", "torch", tmp_path)
    script = (
        "import model, torch; wide = model.Masked(width=64, heads=2);"
        "print(wide(torch.full((3, 5), 2)).shape, wide.model.classifier.in_features)"
    )
    done = run([python_of("torch"), "-c", script], cwd=tmp_path / "ported")
    assert done.stdout.strip() == "torch.Size([3, 2]) 64"


@pytest.mark.parametrize("name", ["net.keras", "net.weights.h5"])
def test_saved_weights_are_the_ones_that_are_ported(name, tmp_path):
    script = (
        f"import sys, numpy as np; sys.path.insert(0, {str(MODELS)!r}); import habits_keras;"
        "net = habits_keras.reduction(); net.weights[1].assign(np.arange(4.0));"
        f"(net.save if {name!r}.endswith('keras') else net.save_weights)({name!r})"
    )
    run([python_of("tensorflow"), "-B", "-c", script], cwd=tmp_path)
    made = [f"{MODELS}/habits_keras.py:reduction", "--weights"] * name.endswith("h5")
    crosstrain("port", *made, name, "--input=8x8x3", "--to", "torch", cwd=tmp_path)
    weights = load_file(tmp_path / "ported/weights.safetensors")
    assert [x.tolist() for k, x in weights.items() if k.endswith("bias")] == [[0, 1, 2, 3]]


def test_a_size_that_has_to_be_fixed_is_said_and_checked(tmp_path):
    assert "note: the input's size is fixed" in port("torch", "Patches 3x16x16", "torch", tmp_path)
    script = "import model, torch; model.load()(torch.zeros(1, 3, 64, 64))"
    done = run([python_of("torch"), "-c", script], cwd=tmp_path / "ported", succeeds=False)
    assert "this port is for x of 3 x 16 x 16" in done.stdout


def test_what_cannot_be_written_is_refused_with_its_line(tmp_path):
    said = port("torch", "Spectral 4", "keras", tmp_path, succeeds=False)
    line = re.search(r"habits_torch\.py:(\d+): fft_rfft", said)[1]
    assert "torch.fft.rfft" in (MODELS / "habits_torch.py").read_text().split("\n")[int(line) - 1]
    assert not list(tmp_path.iterdir())
