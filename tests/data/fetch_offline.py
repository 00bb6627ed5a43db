"""Fetch TFDS sets in a network namespace: `fetch_offline.py CASES.json`.

One process serves all of test_tfds.py, since TensorFlow takes seconds to import. The tests' own
files stand in for the real ones, so their checksums are registered in place of TFDS's.
"""

import fcntl
import json
import socket
import struct
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.datasets.tf_flowers import tf_flowers_dataset_builder as flowers
from tensorflow_datasets.image_classification import cifar

from crosstrain.data.sources.tfds import fetch
from crosstrain.errors import CrosstrainError
from crosstrain.study.datasets import Dataset


class Contest(tfds.core.GeneratorBasedBuilder):
    """A set whose test labels are secret, as ImageNet's are."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        image, label = (
            tfds.features.Image(shape=(1, 1, 1)),
            tfds.features.ClassLabel(names=["z", "a"]),
        )
        features = tfds.features.FeaturesDict({"photo": image, "kind": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, _):
        ranges = {"train": range(10), "validation": range(10, 14), "test": range(14, 16)}
        return {split: self._generate_examples(numbers) for split, numbers in ranges.items()}

    def _generate_examples(self, numbers):
        for n in numbers:
            yield n, {"photo": np.full((1, 1, 1), n, np.uint8), "kind": n % 2 if n < 14 else -1}


class Scenes(tfds.core.GeneratorBasedBuilder):
    """A set with every kind of feature, whose images differ in size."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        kinds = tfds.features
        box = kinds.Tensor(shape=(2,), dtype=np.float32)
        features = {
            "photo": kinds.Image(),
            "segmentation": kinds.LabeledImage(labels=["sky", "sea", "land"]),
            "edges_mask": kinds.Image(shape=(None, None, 1)),
            "kind": kinds.ClassLabel(names=["z", "a"]),
            "caption": kinds.Text(),
            "about": {"age": np.float64, "place": np.str_},
            "bytes": kinds.Tensor(shape=(2,), dtype=np.uint8),
            "objects": kinds.Sequence({"box": box, "name": kinds.Text()}),
        }
        return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

    def _split_generators(self, _):
        ranges = {"train": range(10), "test": range(10, 12)}
        return {split: self._generate_examples(numbers) for split, numbers in ranges.items()}

    def _generate_examples(self, numbers):
        for n in numbers:
            side = 2 + n
            halves = np.ones((side, 1, 1), np.uint8) * np.uint8([0, 1]).repeat(side)[:, None]
            yield (
                n,
                {
                    "photo": np.full((side, 2 * side, 3), n, np.uint8),
                    "segmentation": halves * 2,
                    "edges_mask": halves * 255,
                    "kind": n % 2 if n < 10 else -1,
                    "caption": f"é{n}",
                    "about": {"age": n / 2, "place": "here"},
                    "bytes": np.uint8([n, 255]),
                    "objects": [{"box": np.float32([n, n]), "name": "it"}] * (n % 3),
                },
            )


def packets_with_no_route():
    """Counts every try at an address outside the namespace, TensorFlow's C++ included."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        looked_up.append(arguments[0])
        raise RuntimeError(f"tried to look up {arguments[0]}")


def register(builder, url, file):
    builder.url_infos = {url: tfds.download.checksums.compute_url_info(Path("made", file))}


assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "not in a namespace of its own"
looked_up = []
sys.addaudithook(only_loopback)
with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served"))
threading.Thread(target=server.serve_forever, daemon=True).start()

flowers._URL = f"http://127.0.0.1:{server.server_port}/flower_photos.tgz"
register(flowers.Builder, flowers._URL, "flower_photos.tgz")
# Another variant's file, which the server lacks: asking for it would fail the fetch.
other = tfds.download.checksums.compute_url_info(Path("made", "cifar-10-binary.tar.gz"))
flowers.Builder.url_infos[f"http://127.0.0.1:{server.server_port}/absent.tgz"] = other
for builder, file in ((cifar.Cifar10, "cifar-10"), (cifar.Cifar100, "cifar-100")):
    file += "-binary.tar.gz"
    register(builder, f"https://www.cs.toronto.edu/~kriz/{file}", file)

errors = {}
for name, dataset in json.loads(Path(sys.argv[1]).read_text()).items():
    if name == "flowers":
        Path("served").symlink_to("made")
    try:
        fetch(Dataset(**dataset))
    except CrosstrainError as error:
        errors[name] = str(error)
outcome = {"errors": errors, "looked_up": looked_up, "unrouted": packets_with_no_route()}
Path("outcome.json").write_text(json.dumps(outcome))
