"""Messages as JSON and a list of tensors. Nothing in a message can name a function or a class."""

import json
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quorumsgd.errors import shown
from quorumsgd.hardware.devices import move
from quorumsgd.messages import DTYPES, LONGEST_NAME, MOST_DIMENSIONS, MOST_TENSORS, Message

MOST_HEADER_BYTES = 1 << 20
MOST_VALUES = 64
_NAME = re.compile(rf"[A-Za-z0-9_.#-]{{1,{LONGEST_NAME}}}")


class Refused(Exception):
    """A peer's bytes are not a message. `proven` says that they did come from that peer."""

    def __init__(self, reason: str, proven: bool = False) -> None:
        super().__init__(reason)
        self.proven = proven


class Frame(NamedTuple):
    """What a transport carries."""

    data: bytes
    tensors: list[Tensor]


def encode(message: Message) -> Frame:
    header = [message.op, message.step, list(message.tensors), dict(message.values)]
    tensors: list[Tensor] = []
    storages: set[int] = set()
    for given in message.tensors.values():
        tensor = move(given, "cpu").contiguous()
        storage = tensor.untyped_storage()  # which travels whole, and once
        is_own = storage.data_ptr() not in storages and storage.nbytes() < 2 * tensor.nbytes
        tensors.append(tensor if is_own else tensor.clone())
        storages.add(storage.data_ptr())
    return Frame(json.dumps(header).encode(), tensors)


def check_frame(frame: Frame) -> None:
    """Refuse what would be costly or unsafe even to decrypt."""
    if len(frame.data) > MOST_HEADER_BYTES or len(frame.tensors) > MOST_TENSORS:
        raise Refused(f"oversized: {len(frame.data):,} bytes of header and {len(frame.tensors):,} tensors")
    for tensor in frame.tensors:
        if not _is_plain(tensor):
            raise Refused("a tensor has the wrong layout or dtype: it is not a plain, dense, contiguous CPU tensor")
    if len(frame.tensors) > 1:
        storages = {storage.data_ptr(): storage.nbytes() for storage in map(Tensor.untyped_storage, frame.tensors)}
        if sum(tensor.nbytes for tensor in frame.tensors) > sum(storages.values()):
            raise Refused("tensors have the wrong layout: they claim more bytes than were sent")


def decode(frame: Frame) -> Message:
    header = parse_json(frame.data)
    if not isinstance(header, list) or [type(part) for part in header] != [str, int, list, dict]:
        raise Refused("the header is not [op, step, names, values]")
    op, step, names, values = header
    if not 0 <= step < 2**62 or len(values) > MOST_VALUES:
        raise Refused("the step or the number of values is out of range")
    for name in (op, *names, *values):
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise Refused(f"{shown(name)} is not a name")
    if not len(set(names)) == len(names) == len(frame.tensors):
        raise Refused(f"the header's names do not match the {len(frame.tensors)} tensors")
    if any(
        isinstance(value, list | dict) or isinstance(value, int) and abs(value) >= 2**63 for value in values.values()
    ):
        raise Refused("a value is nested or out of range")
    return Message(op, step, dict(zip(names, frame.tensors, strict=True)), values)


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data.decode())
    except (ValueError, RecursionError):
        raise Refused("it is not JSON, or it nests too deep") from None


def parse_object(data: bytes) -> dict[str, Any]:
    content = parse_json(data)
    if not isinstance(content, dict):
        raise Refused("it does not speak this protocol")
    return content


def _is_plain(tensor: Any) -> bool:
    return bool(
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and tensor.dtype in DTYPES
        and not (tensor.is_nested or tensor.requires_grad or tensor.is_neg())
        and tensor.ndim <= MOST_DIMENSIONS
        and tensor.is_contiguous()
        and tensor.storage_offset() * tensor.element_size() + tensor.nbytes <= tensor.untyped_storage().nbytes()
    )
