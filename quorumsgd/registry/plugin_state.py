"""The `state` of a user's rule or attack, as the plug-in has it and as a checkpoint or a message holds it.

It makes the same round trip in every step, so that nothing is different after a resume or on another transport.
"""

from numbers import Integral
from typing import Any
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from quorumsgd.errors import InputError, shown
from quorumsgd.messages import DTYPES, LONGEST_NAME, MOST_DIMENSIONS, MOST_TENSORS, Tensors

NUMBER = "#n"  # starts a key that was a whole number; an escape has two hexadecimal digits after its sign
LONGEST_KEY = LONGEST_NAME - 80  # leaves room for the prefixes that it gets
MOST_KEYS = MOST_TENSORS * 3 // 4


def lent_state(kept: Tensors, device: torch.device) -> dict[Any, Tensor]:
    """Return a copy that the plug-in may change in place, with its keys in order."""
    state = {_key_of(name): tensor.to(device, copy=True) for name, tensor in kept.items()}
    return dict(sorted(state.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def kept_state(state: dict[Any, Any], owner: str) -> dict[str, Tensor]:
    if len(state) > MOST_KEYS:
        raise InputError(f"{owner} has {len(state):,} keys in its state, and may have {MOST_KEYS:,}. Stack some.")
    return {_name_of(key, owner): _checked_copy(value, key, owner) for key, value in state.items()}


def check_state_size(state: Tensors, most_bytes: int, owner: str) -> None:
    if (size := sum(tensor.nbytes for tensor in state.values())) > most_bytes:
        raise InputError(
            f"the state of {owner} has grown to {size:,} bytes, and this job allows {most_bytes:,}. "
            "Keep fewer rounds, or fewer columns."
        )


def _name_of(key: Any, owner: str) -> str:
    if isinstance(key, Integral):
        return f"{NUMBER}{int(key)}"
    name = quote(key, safe="").replace("~", "%7E").replace("%", "#") if isinstance(key, str) else ""
    if not 0 < len(name) <= LONGEST_KEY:
        raise InputError(
            f"{owner} has the key {shown(key)} in its state. Use a short text or a whole number, as from int(rank)."
        )
    return name


def _key_of(name: str) -> str | int:
    return int(name.removeprefix(NUMBER)) if name.startswith(NUMBER) else unquote(name.replace("#", "%"))


def _checked_copy(value: Any, key: Any, owner: str) -> Tensor:
    place = f"{owner} has put into state[{shown(key)}]"
    if not isinstance(value, Tensor):
        raise InputError(f"{place} a {type(value).__name__}, and only tensors are saved. Use torch.tensor or stack.")
    if value.dtype not in DTYPES:
        raise InputError(f"{place} a tensor of {value.dtype}. Use one of {', '.join(map(str, DTYPES))}.")
    if value.layout != torch.strided or value.is_nested or value.ndim > MOST_DIMENSIONS or not value.numel():
        raise InputError(
            f"{place} a tensor that is empty, sparse or of over {MOST_DIMENSIONS} dimensions. "
            "Make it dense, and leave the key out until it has a value."
        )
    return value.detach().resolve_neg().clone(memory_format=torch.contiguous_format).as_subclass(Tensor)
