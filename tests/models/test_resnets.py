import numpy as np
import pytest
from harness.lab import FRAMEWORKS, Lab
from harness.support import shared, tiny_study

from crosstrain.errors import CrosstrainError
from crosstrain.models.pretrained import HUB_WEIGHTS, HubWeights, fetch_weights

pytestmark = pytest.mark.xdist_group("resnets")


@pytest.mark.slow
def test_both_backends_reproduce_timms_features(tmp_path):
    reference = np.load(shared("reference/resnet-features.npz"))
    images, labels = reference["images"], np.arange(4)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    lab = Lab(tmp_path)
    for kind, weights in HUB_WEIGHTS.items():
        fetch_weights(weights)
        # One comes from the cache of hub downloads, and one from a file that the study names.
        pretrained = True if kind == "resnet18" else str(weights.path)
        layers = [{kind: {"pretrained": pretrained}}, "global_avg_pool", {"dense": {"units": 4}}]
        study = tiny_study(layers=layers, freeze=["backbone.*"], cache_features=True, epochs=0)
        for framework in FRAMEWORKS:
            features = str(tmp_path / f"{kind}-{framework}")
            lab.train(lab.config(study), framework, patch=["features_kept_in", features])
    lab.run()
    for kind in HUB_WEIGHTS:
        for framework in FRAMEWORKS:
            file = next((tmp_path / f"{kind}-{framework}").rglob("features.npy"))
            np.testing.assert_allclose(np.load(file), reference[kind], rtol=0, atol=1e-3)


def test_weights_with_another_checksum_never_enter_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTRAIN_CACHE", str(tmp_path))
    real = HUB_WEIGHTS["resnet18"]
    wrong = HubWeights(real.repository, real.revision, "0" * 64)
    with pytest.raises(CrosstrainError, match=f"sha256 is {real.sha256}"):
        fetch_weights(wrong)
    assert not list(tmp_path.rglob("*.safetensors"))
