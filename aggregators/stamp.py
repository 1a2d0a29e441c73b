"""Marks a `state_dict` that users store with its format and its owner, in tensors, so that any loader takes it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quorumsgd.aggregators.chain import Chain
from quorumsgd.errors import InputError, check_format


def owner_of(chain: Chain) -> str:
    """A user's file may move, so only the function's name counts."""
    return "rule " + "+".join(plugin.name.rpartition(":")[2] for plugin in chain.plugins)


def stamp(version: int, owner: str) -> dict[str, Tensor]:
    return {"format": torch.tensor(version), "owner": torch.tensor(list(owner.encode()), dtype=torch.uint8)}


def check_stamp(state: Any, version: int, owner: str, kind: str, keys: set[str]) -> None:
    if not isinstance(state, Mapping) or not {"format", "owner", *keys} <= state.keys():
        raise InputError(f"that is no state of {kind}. Pass what its state_dict() has returned.")
    check_format("the state", int(state["format"]), version)
    if (other := stamped_owner(state)) != owner:
        raise InputError(f"the state is of {other}, and this {kind} is of {owner}. Load its own, or none.")


def stamped_owner(state: Any) -> str:
    return bytes(state["owner"].tolist()).decode() if isinstance(state, Mapping) and "owner" in state else ""
