"""Every random draw is a function of the seed, its purpose and the step.

So all frameworks see the same job, a resumed run needs no generator state, and the number of
workers does not change what is learned.
"""

import hashlib

import numpy as np


def generator(seed: int, purpose: str, step: int = 0) -> np.random.Generator:
    digest = hashlib.sha256(f"{seed}/{step}/{purpose}".encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest[:16])))
