"""New samples that are arrays, as for the data set `npz` and for the user's own."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quorumsgd.data.npz import check_finite, read_inputs
from quorumsgd.errors import InputError
from quorumsgd.inference.parts import Part, as_path
from quorumsgd.record.model_card import ModelCard

ARRAY_FILES = (".npz", ".npy")
GIVEN_SAMPLES = "the given samples"
NUMBERS_AT_ONCE = 1 << 16  # small samples go in larger batches than in training


def array_parts(card: ModelCard, source: Any) -> Iterator[Part]:
    shape = card.sizes.input_shape
    if not card.sizes.are_known and not isinstance(source, Mapping | tuple):
        array = as_array(source)
        shape = array.shape[1:]
    elif shape is None:
        yield from _several_inputs(card, source)
        return
    else:
        array = as_array(source)
    array = array[None] if array.shape == shape else array
    if array.ndim != len(shape) + 1 or card.has_one_shape and array.shape[1:] != shape:
        raise wrong_shape(array, shape, source)
    for rows in batches(len(array), card):
        inputs = torch.tensor(array[rows].astype(array.dtype.newbyteorder("=")))
        yield Part(inputs.double() if card.sizes.takes_reals else inputs, len(inputs))


def as_array(source: Any) -> NDArray[Any]:
    path = as_path(source)
    if path is not None and path.suffix.lower() not in ARRAY_FILES:
        raise InputError(f"the model takes arrays, and {path} is no .npz or .npy file. Save them with np.savez.")
    if isinstance(source, Tensor):
        source = source.detach().cpu().double() if source.is_floating_point() else source.cpu()
    try:
        array = np.asarray(source) if path is None else read_inputs(path)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"the samples make no array ({error}). Give them one shape.") from None
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"the model takes numbers, and got {array.dtype} of the shape {array.shape}. Pass an array.")
    check_finite(array, path or GIVEN_SAMPLES)
    return array


def batches(count: int, card: ModelCard) -> Iterator[slice]:
    is_small = card.sizes.takes_reals and card.sizes.input_shape is not None
    size = max(card.batch, NUMBERS_AT_ONCE // math.prod(card.sizes.input_shape or ()) if is_small else 0)
    return (slice(start, start + size) for start in range(0, count, size))


def wrong_shape(array: NDArray[Any], shape: tuple[int, ...], source: Any) -> InputError:
    return InputError(
        f"the model takes samples of the shape {shape}, and the array of {as_path(source) or GIVEN_SAMPLES} has "
        f"{array.shape}. Stack such samples along a first axis."
    )


def _several_inputs(card: ModelCard, source: Any) -> Iterator[Part]:
    """A tuple or a mapping of arrays, as a batch of the user's data set was."""
    if not isinstance(source, Mapping | tuple | list) or not source:
        raise InputError("the model takes several inputs. In Python, pass predict a tuple or a dict of arrays.")
    named = source if isinstance(source, Mapping) else dict(enumerate(source))
    arrays = {name: as_array(each) for name, each in named.items()}
    counts = sorted({len(array) for array in arrays.values()})
    if len(counts) > 1:
        raise InputError(f"one input has {counts[0]} samples, and another {counts[-1]}. Give all as many.")
    for rows in batches(counts[0], card):
        inputs = {name: torch.tensor(array[rows]) for name, array in arrays.items()}
        size = len(range(counts[0])[rows])
        yield Part(inputs if isinstance(source, Mapping) else tuple(inputs.values()), size)
