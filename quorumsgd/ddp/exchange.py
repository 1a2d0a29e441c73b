"""Moves the bytes of an all-reduce: each rank takes one slice of the columns from all, and gives all its result.

The slices follow the model's order, which DDP's buckets do not keep. The gradient is cut into chunks, and rank r takes
the r-th part of each. So a chunk can travel while the backward pass goes on, and loads all links alike. A large
parameter is a chunk of its own, which leaves from its bucket and returns there. The rest is copied together.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from quorumsgd.aggregators.kernels.cpu import padded_matrix
from quorumsgd.aggregators.kernels.plain import Floats
from quorumsgd.errors import InputError

CHUNK_NUMBERS = 1 << 22  # at most, of those that are copied together
LARGE_NUMBERS = 1 << 17


def sending_device(own: torch.device, backend_config: str) -> torch.device:
    """Gloo sends only from the host's memory. The config reads like `cpu:gloo,cuda:nccl`."""
    backends = dict(pair.split(":") for pair in backend_config.split(","))
    if backends.get(own.type) != "gloo":
        return own
    if "cpu" not in backends:
        raise InputError(f"ddp_hook cannot send through {backend_config}. Pass init_process_group gloo or nccl.")
    return torch.device("cpu")


class Exchange:
    def __init__(self, parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.n = group, group.rank(), group.size()
        self.global_ranks = dist.get_process_group_ranks(group)
        self._indices = {id(each): index for index, each in enumerate(parameters)}
        dtype = reduce(torch.promote_types, (each.dtype for each in parameters))
        device = sending_device(parameters[0].device, dist.get_backend_config(group))
        sizes = np.array([each.numel() for each in parameters])
        is_large = (sizes >= LARGE_NUMBERS) & [(each.dtype, each.device) == (dtype, device) for each in parameters]
        self._own_widths = (sizes - 1) // self.n * is_large  # of one rank's part of each; a few numbers are left over
        self._starts, self._own_starts, self._packed_starts = (
            np.cumsum([0, *each]) for each in (sizes, self._own_widths, sizes - self.n * self._own_widths)
        )
        self.d, self._packed_count = int(self._starts[-1]), int(self._packed_starts[-1])
        self._chunks = -(-self._packed_count // CHUNK_NUMBERS)
        self._width = -(-self._packed_count // (self._chunks * self.n))  # of one rank's part of one chunk
        self._packed = torch.zeros(self._chunks, self.n, self._width, dtype=dtype, device=device)
        shape = self.n, int(self._own_starts[-1]) + self._chunks * self._width
        self._matrix = padded_matrix(*shape, dtype) if self._packed.is_cpu else self._packed.new_empty(shape)
        self.begin()

    def __getstate__(self) -> dict[str, Any]:
        """A copy serves no model."""
        return {"rank": self.rank, "n": self.n, "d": self.d, "global_ranks": self.global_ranks}

    def has_gradient(self) -> bool:
        return any(parts.any() for parts in self._sent.values())

    def begin(self) -> None:
        self._under_way: list[dist.Work] = []
        self._sent: dict[int, Tensor] = {}  # each chunk as n parts, by its first column in the matrix
        self._lacking = dict(self._overlaps(0, self._packed_count))

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        """Take one parameter's gradient, and send off each chunk that it completes."""
        index = self._indices[id(parameter)]
        own_chunk, rest, place = self._split(index, gradient)
        if own_chunk.numel():
            self._send(int(self._own_starts[index]), own_chunk)
        place.copy_(rest)
        for chunk, count in self._overlaps(int(self._packed_starts[index]), len(rest)):
            self._lacking[chunk] -= count
            if not self._lacking[chunk]:
                self._send(int(self._own_starts[-1]) + chunk * self._width, self._packed[chunk])

    def matrix(self) -> Tensor:
        """Wait for this rank's columns of all gradients."""
        if any(self._lacking.values()):
            raise InputError("DDP has kept some gradients from ddp_hook. Have it reduce every trainable parameter.")
        self._wait()
        return self._matrix

    def share(self, result: Tensor) -> None:
        """Give all ranks the result for this one's columns, and take theirs."""
        for start, parts in self._sent.items():
            self._swap(result.narrow(0, start, parts.shape[1]).expand_as(parts), parts)
        self._wait()
        self._packed.view(-1)[self._packed_count :] = 0

    def result_for(self, parameter: Tensor, gradient: Tensor) -> None:
        _, rest, place = self._split(self._indices[id(parameter)], gradient)
        rest.copy_(place)

    def sum(self, part: Floats) -> Floats:
        """An all-reduce may round otherwise on each rank, and the ranks would then take different branches."""
        own = torch.from_numpy(np.ascontiguousarray(part, np.float64)).to(self._packed.device)
        parts = own.new_empty(self.n, *own.shape)
        self._swap(own.expand_as(parts), parts)
        self._wait()
        return np.asarray(parts.cpu().numpy().sum(axis=0))

    def places(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        wanted = columns.cpu().numpy()
        index = np.searchsorted(self._starts, wanted, side="right") - 1
        offset, width = wanted - self._starts[index], self._own_widths[index]
        own_rank, own_within = np.divmod(offset, np.maximum(width, 1))
        part, within = np.divmod(self._packed_starts[index] + offset - self.n * width, self._width)
        is_packed = offset >= self.n * width
        ranks = np.where(is_packed, part % self.n, own_rank)
        packed_place = self._own_starts[-1] + part // self.n * self._width + within
        places = np.where(is_packed, packed_place, self._own_starts[index] + own_within)
        return torch.from_numpy(ranks == self.rank).to(columns.device), torch.from_numpy(places).to(columns.device)

    def within(self, columns: slice) -> NoReturn:
        raise AssertionError("a rule under DDP is told of no layers, since a rank's columns are spread over them all")

    def _split(self, index: int, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return its own chunk, the rest of it, and that rest's place among the packed numbers."""
        numbers, width = gradient.view(-1), int(self._own_widths[index])
        place = self._packed.view(-1)[self._packed_starts[index] : self._packed_starts[index + 1]]
        return numbers[: self.n * width].view(self.n, width), numbers[self.n * width :], place

    def _send(self, start: int, parts: Tensor) -> None:
        self._sent[start] = parts
        self._swap(parts, self._matrix.narrow(1, start, parts.shape[1]))

    def _overlaps(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        """Yield each chunk that some numbers lie in, and how many of them do."""
        size = self.n * self._width
        for chunk in range(start // size, -(-(start + count) // size)) if count else ():
            yield chunk, min(start + count, (chunk + 1) * size) - max(start, chunk * size)

    def _swap(self, outgoing: Tensor, incoming: Tensor) -> None:
        """Begin to send row r of one to rank r, and to receive row r of the other from it."""
        incoming[self.rank].copy_(outgoing[self.rank])
        operations = [
            dist.P2POp(operation, rows[rank], self.global_ranks[rank], self._group, len(self._under_way))
            for operation, rows in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank in range(self.n)
            if rank != self.rank
        ]
        self._under_way += dist.batch_isend_irecv(operations) if operations else []

    def _wait(self) -> None:
        while self._under_way:
            self._under_way.pop(0).wait()
