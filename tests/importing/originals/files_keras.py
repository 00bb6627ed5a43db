"""Load Keras 2's files, and files that are broken or hold code. Print what came of each."""

import json
import marshal
import zipfile
from base64 import b64encode
from pathlib import Path

import h5py
import keras
import numpy as np
from keras import layers

from crosstrain.errors import CrosstrainError
from crosstrain.importers.keras import saved

# Each of these, if it ran, would leave the file `ran` in the working folder.
PLANTED = eval("lambda x: open('ran', 'w').close() or x")
CODE = b64encode(marshal.dumps(PLANTED.__code__)).decode()
Path("planted.py").write_text("open('ran', 'w').close()\ndef f(x): return x\n")
FUNCTIONS = {
    "bytecode": {
        "class_name": "__lambda__",
        "config": {"code": CODE, "defaults": None, "closure": None},
    },
    "function": {"class_name": "function", "module": "planted", "config": "f"},
    "utility": {"class_name": "function", "module": "keras.utils", "config": "set_random_seed"},
}


def edited_archive(name, edit):
    with zipfile.ZipFile("plain.keras") as old, zipfile.ZipFile(name, "w") as new:
        config = json.loads(old.read("config.json"))
        edit(config["config"]["layers"][1])
        for each in old.namelist():
            new.writestr(each, json.dumps(config) if each == "config.json" else old.read(each))


def edited_h5(name, source, old, new):
    Path(name).write_bytes(Path(source).read_bytes())
    with h5py.File(name, "r+") as file:
        assert old in file.attrs["model_config"]
        file.attrs["model_config"] = file.attrs["model_config"].replace(old, new)


plain = keras.Sequential(
    [keras.Input((3,)), layers.Lambda(keras.ops.tanh, name="own"), layers.Dense(2)]
)
plain.save("plain.keras")
plain.save_weights("only.weights.h5")
for kind, function in FUNCTIONS.items():
    edited_archive(f"{kind}.keras", lambda layer, f=function: layer["config"].update(function=f))
edited_archive("class.keras", lambda layer: layer.update(module="planted", class_name="Mine"))
edited_archive("wrapper.keras", lambda layer: layer.update(class_name="TFSMLayer"))
edited_archive("setting.keras", lambda layer: layer["config"].update(colour=3))
edited_h5("module.h5", "with_lambda.h5", '"module": "__main__"', '"module": "planted"')
edited_h5("writing.h5", "operations.h5", '"function": "nn.relu"', '"function": "io.write_file"')
edited_h5("custom.h5", "images.h5", '"ThresholdedReLU"', '"Mine"')
edited_h5("unfit.h5", "images.h5", '"units": 3', '"units": 4')
Path("short.h5").write_bytes(Path("images.h5").read_bytes()[:9000])
Path("text.keras").write_text("version https://git-lfs")

found, expected = {}, json.loads(Path("expected.json").read_text())
expected["plain"] = (x := np.ones((1, 3))), plain(x)
for path in sorted([*Path().glob("*.h5"), *Path().glob("*.keras")]):
    try:
        model = saved.load(path)
    except CrosstrainError as error:
        found[path.name] = str(error)
    else:
        x, y = map(np.array, expected[path.stem])
        frozen = [each.path for each in model.non_trainable_weights if "kernel" in each.path]
        found[path.name] = [float(np.abs(model(x, training=False) - y).max()), frozen]
print(json.dumps(found))
