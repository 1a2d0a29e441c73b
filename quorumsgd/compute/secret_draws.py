"""Random numbers from the operating system's cryptographic generator: none of them gives away another."""

import secrets

import numpy as np
from numpy.typing import NDArray


def secret_uniform(count: int) -> NDArray[np.float64]:
    """Return multiples of 2^-53 in [0, 1)."""
    return (_words(count) >> np.uint64(11)) * 2.0**-53


def secret_normal(count: int) -> NDArray[np.float64]:
    """Return standard normal numbers. One bit is the sign, and 63 place it in its tail, which so reaches 9.1."""
    from scipy.special import ndtri

    words = _words(count)
    tail = ((words >> np.uint64(1)) + 0.5) * 2.0**-64
    signs = 1.0 - 2.0 * (words & np.uint64(1))
    return np.asarray(signs * ndtri(tail))


def _words(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(secrets.token_bytes(8 * count), np.uint64)
