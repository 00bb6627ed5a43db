"""A stand-in for nvidia-smi, for tests of what is chosen. Nothing here computes on a GPU."""

import os


def stand_in_gpus(
    folder, count, *, complaint=None, capability="8.6", driver="580.35", mode="Default"
):
    """The variables under which a process sees `count` GPUs, with claims of their own."""
    card = f"NVIDIA Stand-in, {driver}, {capability}, {mode}"
    rows = "".join(f"{i}, GPU-{str(i) * 8}-abcd, {card}\n" for i in range(count))
    tool = folder / "gpu-bin" / "nvidia-smi"
    tool.parent.mkdir(parents=True, exist_ok=True)
    body = f"echo '{complaint}'; exit 9" if complaint else f"printf '{rows}'"
    if not complaint:
        body = f'case "$1" in *memory.free) echo 40000;; *) {body};; esac'
    tool.write_text(f"#!/bin/sh\n{body}\n")
    tool.chmod(0o755)
    kept = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return kept | {"PATH": f"{tool.parent}:{os.environ['PATH']}", "TMPDIR": str(tool.parent)}
