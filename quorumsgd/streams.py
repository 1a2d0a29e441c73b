"""Random streams that depend on (seed, purpose, rank, step) and on nothing that happened before."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, rank: int = 0, step: int = 0) -> int:
    digest = hashlib.sha256(f"{seed}/{purpose}/{rank}/{step}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def torch_stream(seed: int, purpose: str, rank: int = 0, step: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, purpose, rank, step))


def numpy_stream(seed: int, purpose: str, rank: int = 0, step: int = 0) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, rank, step))


_GLOBAL_GENERATORS = threading.RLock()


@contextmanager
def global_stream(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, which initialisers and dropout draw from, and put them back afterwards."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    with _GLOBAL_GENERATORS:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def user_stream(seed: int) -> Iterator[None]:
    """Seed every global generator that the user's code may draw from: torch's, numpy's and Python's."""
    with global_stream(seed):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
