"""Time `stock` beside the own code of imported models. README.md has the figures."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from zoo import ZOO, Study, run_study, written_in

from crosstrain.models.model import Model, imported_layers

OF_THE_ZOO = (
    "timm resnet18",
    "timm vit_tiny_patch16_224",
    "torchvision efficientnet_b0",
    "keras MobileNetV2",
    "paddle resnet18",
)
BATCH = 16


def of_the_zoo(name: str) -> Study:
    side, layers = ZOO[name]
    noise = {"shape": [side, side, 3], "classes": 4, "train": 2 * BATCH, "test": 4}
    return {"synthetic": noise}, layers, {"batch_size": BATCH}


# Each has the least ratio that it may have.
MODELS = {name: (of_the_zoo(name), 0.9) for name in OF_THE_ZOO}
for kind in ("keras", "paddle", "torch", "flax"):
    MODELS[f"{kind} LSTM"] = (
        written_in(kind, "Lstm", 64 * 32, 32, steps=64, inputs=32, width=128),
        0.85,
    )
    MODELS[f"{kind} 3-D U-Net"] = written_in(kind, "UNet", 16**3, 4, side=16, width=8), 0.85


def ratio(study: Study, folder: Path) -> dict[str, Any]:
    (layer,) = imported_layers(Model.model_validate({"layers": study[1]})).values()
    settings = {"optimizer": {"name": "adamw", "lr": 1e-4, "weight_decay": 0.01}}
    settings |= {"execution": {"preset": "stock", "threads": 1}}
    folder.mkdir(parents=True, exist_ok=True)
    timing = {"precision": 0.03, "budget": 30}
    results = run_study(study, folder, settings, frameworks=[layer.backend], timing=timing)
    return json.loads((results.folder / "summary.json").read_bytes())["comparisons"][0][
        "speed_ratio"
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of names; default: all")
    parser.add_argument("--directory", type=Path, default=Path("results/originals"))
    options = parser.parse_args()
    names = [name for name in MODELS if any(part in name for part in options.only or [""])]
    found = {name: ratio(MODELS[name][0], options.directory / name) for name in names}
    print("| model | `stock` over the original | 95% interval |\n| --- | --- | --- |")
    for name, each in found.items():
        print("| {} | {:.2f}× | {:.2f}–{:.2f} |".format(name, each["mean"], *each["interval"]))
    return int(not found or any(each["mean"] < MODELS[name][1] for name, each in found.items()))


if __name__ == "__main__":
    sys.exit(main())
