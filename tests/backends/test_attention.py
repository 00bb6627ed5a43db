"""A language model on a GPU: parity, which attention ran, and reruns."""

import pytest
from harness.backends import GPU, PRESENT
from harness.lab import Lab
from harness.support import REPOSITORY, tiny_study

ARGS = {"vocabulary": "classes", "context": 16, "width": 32, "heads": 2, "depth": 2}
GPT = {"torch": {"call": f"{REPOSITORY}/config/studies/gpt.py:GPT", "args": ARGS}}
TEXT = {"text": str(REPOSITORY / "LICENSE"), "context": 16, "limit": {"train": 36, "test": 8}}
STUDY = tiny_study(layers=[GPT], batch_size=12, epochs=1) | {"datasets": {"toy": TEXT}}


@pytest.mark.gpu
@pytest.mark.parametrize("is_fast", [False, True], ids=["repeatable", "flash"])
def test_fused_attention_holds_parity(tmp_path, is_fast):
    lab = Lab(tmp_path, device=GPU, reference="torch")
    fast = {"precision": "mixed_bfloat16", "execution": {"deterministic": False}}
    config = lab.config(STUDY, **fast if is_fast else {})
    lab.device = "cpu"
    lab.import_model(config)
    printed, lab.device = lab.run(), GPU
    able = [name for name in PRESENT if GPU == "gpu" or not is_fast or name != "paddle"]
    probe = lab.probe(config)
    records = [lab.against(probe, config, framework=name) for name in able if name != "torch"]
    runs = {name: [lab.train(config, name) for _ in range(2)] for name in able}
    printed += lab.run()
    assert [read().outcome for read in records] == ["holds"] * len(records), printed
    for name, (first, again) in runs.items():
        is_fused = name == "torch" or (is_fast and GPU == "gpu" and name != "tensorflow")
        assert first.record.attention[0].startswith("fused") == is_fused
        assert is_fast or first.files.model.read_bytes() == again.files.model.read_bytes()
