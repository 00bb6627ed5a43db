"""Fetch pretrained weights from the Hugging Face hub, by revision and checksum."""

from filelock import FileLock

from crosstrain.errors import CrosstrainError
from crosstrain.files import hold, remove, sha256_of
from crosstrain.models.pretrained import HubWeights

FILE = "model.safetensors"


def fetch_weights(weights: HubWeights) -> None:
    hold(weights.path)
    weights.path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(weights.path.with_suffix(".lock")):
        if not weights.path.exists():
            _download(weights)


def _download(weights: HubWeights) -> None:
    from huggingface_hub import hf_hub_download

    # A fixed name, so that an interrupted download goes on where it stopped.
    scratch = weights.path.with_suffix(".download")
    try:
        hf_hub_download(weights.repository, FILE, revision=weights.revision, local_dir=scratch)
    except Exception as error:  # The client's errors share no base but this one.
        address = f"https://huggingface.co/{weights.repository}/resolve/{weights.revision}/{FILE}"
        raise CrosstrainError(
            f"cannot fetch {weights.repository} ({type(error).__name__}: {error}).\n"
            f"Without a network, download {address} elsewhere, then save it as {weights.path} or "
            "name it in the study: `pretrained: FILE`."
        ) from None
    try:
        if (found := sha256_of(scratch / FILE)) != weights.sha256:
            raise CrosstrainError(
                f"{weights.repository}: the download's sha256 is {found}, not {weights.sha256}; "
                "it was thrown away"
            )
        (scratch / FILE).replace(weights.path)
    finally:
        remove(scratch)
