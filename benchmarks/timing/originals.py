"""Time `stock` beside the own code of five models of the zoo. README.md has the figures."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from zoo import ZOO

from crosstrain.bundle import OWN_COMMAND
from crosstrain.models.model import Model, imported_layers

MODELS = (
    "timm resnet18",
    "timm vit_tiny_patch16_224",
    "torchvision efficientnet_b0",
    "keras MobileNetV2",
    "paddle resnet18",
)
LEAST, BATCH = 0.9, 16


def ratio(name: str, folder: Path) -> dict[str, object]:
    side, layers = ZOO[name]
    (layer,) = imported_layers(Model.model_validate({"layers": layers})).values()
    noise = {"shape": [side, side, 3], "classes": 4, "train": 2 * BATCH, "test": 4}
    experiment = {"dataset": "noise", "model": "net", "batch_size": BATCH, "epochs": 1}
    experiment |= {"optimizer": {"name": "adamw", "lr": 1e-4, "weight_decay": 0.01}}
    experiment |= {"execution": {"preset": "stock", "threads": 1}}
    study = {"name": "original", "frameworks": [layer.backend], "seeds": [0]}
    study |= {
        "timing": {"precision": 0.03, "budget": 30},
        "datasets": {"noise": {"synthetic": noise}},
    }
    study |= {"models": {"net": {"layers": layers}}, "experiments": {"stock": experiment}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.yaml").write_text(json.dumps(study))
    command = [*OWN_COMMAND, "run", "study.yaml", "--cores", "1"]
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    summary = json.loads((folder / "results" / "original" / "summary.json").read_bytes())
    return summary["comparisons"][0]["speed_ratio"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names in benchmarks/zoo.py")
    parser.add_argument("--directory", type=Path, default=Path("results/originals"))
    options = parser.parse_args()
    found = {name: ratio(name, options.directory / name) for name in options.models}
    print("| model | `stock` over the original | 95% interval |\n| --- | --- | --- |")
    for name, each in found.items():
        print("| {} | {:.2f}× | {:.2f}–{:.2f} |".format(name, each["mean"], *each["interval"]))
    return int(any(each["mean"] < LEAST for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
