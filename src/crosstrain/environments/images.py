"""An environment as a container image, named by all that goes into it."""

import hashlib
import os
import platform
import re
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from crosstrain import events
from crosstrain.bundle import ROOT, lock_file
from crosstrain.environments import apptainer
from crosstrain.environments.builders import ImageBuilder, find_builder
from crosstrain.environments.requirements import lock_lines
from crosstrain.environments.virtual import Environment
from crosstrain.errors import CrosstrainError
from crosstrain.files import (
    cache_root,
    describe_download,
    remove,
    replacing,
    sha256_of,
    write_atomically,
)
from crosstrain.locks import hold, locked
from crosstrain.machine.description import digest_file
from crosstrain.results.records import Stored
from crosstrain.scratch import scratch_folder

DOCKERFILE = ROOT / "docker" / "Dockerfile"
PINS = Path("images.json")


class Pins(Stored):
    """`crosstrain images --push` leaves this file in the working directory."""

    digests: dict[str, str] = {}
    """The registry's digest for each tag."""

    @classmethod
    def current(cls) -> "Pins":
        return cls.read(PINS) if PINS.exists() else cls()


def registry() -> str | None:
    chosen = os.environ.get("CROSSTRAIN_REGISTRY", "").removeprefix("docker://").rstrip("/")
    if chosen and not re.fullmatch(r"[\w.-]+(:\d+)?(/[a-z0-9._-]+)*", chosen):
        raise CrosstrainError(
            f"CROSSTRAIN_REGISTRY={chosen}: expected a host and a lower-case path, as in "
            "registry.example.org/team"
        )
    return chosen or None


def base_image() -> str | None:
    """Return the image that replaces the Dockerfile's own."""
    chosen = os.environ.get("CROSSTRAIN_BASE_IMAGE")
    if chosen and not re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", chosen):
        raise CrosstrainError(
            f"CROSSTRAIN_BASE_IMAGE={chosen}: a tag can move; pin it as NAME@sha256:DIGEST"
        )
    return chosen or None


@dataclass(frozen=True)
class Image:
    environment: Environment

    @cached_property
    def key(self) -> str:
        recipe = [*lock_lines(DOCKERFILE), *lock_lines(lock_file("bootstrap"))]
        parts = [*recipe, base_image() or "", self.environment.digest]
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]

    @property
    def tag(self) -> str:
        return f"{registry() or 'localhost'}/crosstrain-{self.environment.name}:{self.key}"

    @property
    def pushed_digest(self) -> str | None:
        return Pins.current().digests.get(self.tag)

    @property
    def reference(self) -> str:
        """Name the image by digest if possible, since even a content tag can be overwritten."""
        digest = self.pushed_digest
        return f"{self.tag.rpartition(':')[0]}@{digest}" if digest else self.tag

    @property
    def sif(self) -> Path:
        name = f"{self.environment.name}-{self.key}-{platform.machine()}.sif"
        return cache_root() / "images" / name

    def build(self, builder: ImageBuilder, log: Path | None = None) -> None:
        digest, base = self.environment.digest, base_image()
        arguments = {"LOCK_DIGEST": digest} | ({"BASE_IMAGE": base} if base else {})
        with scratch_folder() as context:
            shutil.copyfile(lock_file("bootstrap"), context / "bootstrap.txt")
            self.environment.requirements.write(context / f"{digest}.txt", context / "unhashed.txt")
            builder.build(DOCKERFILE, context, self.tag, arguments, log)

    def push(self, builder: ImageBuilder, log: Path | None = None) -> None:
        digest = builder.push(self.tag, log)
        Pins(digests=Pins.current().digests | {self.tag: digest}).write(PINS)

    def make_sif(self, log: Path | None = None) -> None:
        """Pull the image from the registry, or without one build it here."""
        hold(self.sif)
        if self.sif.exists():
            return
        with locked(self.sif):
            if self.sif.exists():
                return
            # In the cache, since an image is gigabytes and /tmp is often small.
            scratch = self.sif.with_suffix(".scratch")
            remove(scratch)
            scratch.mkdir()
            try:
                source = self._source(scratch, log)
                with replacing(self.sif) as draft:
                    apptainer.convert(source, draft, scratch, log)
                    digest = f"sha256:{sha256_of(draft)}\n"
                    write_atomically(digest_file(self.sif), digest)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def _source(self, scratch: Path, log: Path | None) -> str:
        apptainer.find_program()
        # It is there twice for a time: unpacked, and as the file that is made from that.
        size = describe_download(2 * self.environment.size, scratch)
        if registry():
            events.note(f"pulling {self.reference}, once: {size}")
            return f"docker://{self.reference}"
        builder = find_builder()
        events.note(f"building {self.tag} with {builder.program}, once: {size}")
        self.build(builder, log)
        return builder.export(self.tag, scratch, log)
