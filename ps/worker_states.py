"""Carries the workers' own state, such as their momentum, into a checkpoint and back.

The server never computes with it: a worker only gets back what it gave.
"""

from collections.abc import Iterable

import torch

from quorumsgd.messages import EXPORT, RESTORE, Failure, Message, Outcome, prefixed
from quorumsgd.record.checkpoint import Checkpoint, Draft
from quorumsgd.transport.caller import Caller

BYTES_AT_ONCE = 1 << 27  # large states travel in turns, so that they are never all in memory


class WorkerStates:
    def __init__(self, caller: Caller, workers: int, most_bytes: int) -> None:
        self._caller, self._workers, self._most_bytes = caller, workers, most_bytes
        self._step = 0
        self._source: Checkpoint | None = None
        self._unrestored: set[int] = set()

    def export(self, draft: Draft, step: int, ranks: set[int], expected: set[int]) -> dict[int, Failure]:
        """Add these workers' states to the draft. Return why not, for those that are `expected` to have one."""
        failures = {}
        for turn in self._turns(ranks):
            for rank, reply in self._caller.ask(dict.fromkeys(turn, Message(EXPORT, step))):
                state = self._storable(reply, rank in expected)
                if isinstance(state, Message) and not state.tensors:
                    draft.without_state.append(rank)
                elif isinstance(state, Message):
                    draft.add(f"worker-{rank}", prefixed("state", state.tensors))
                elif rank in expected:
                    failures[rank] = state
        return failures

    def start_from(self, step: int, checkpoint: Checkpoint | None) -> None:
        """Have `restore` set the workers back, since they may have outlived a server that had come further."""
        self._step, self._source, self._unrestored = step, checkpoint, set(range(self._workers))

    def restore(self, reachable: set[int]) -> None:
        for turn in self._turns(self._unrestored & reachable):
            for rank, reply in self._caller.ask({rank: self._request(rank) for rank in turn}):
                if isinstance(reply, Message):
                    self._unrestored.remove(rank)

    def stop_restoring(self, ranks: Iterable[int] | None = None) -> None:
        """For all, or for those whose reply has counted: setting one back then would undo a part of the step."""
        self._unrestored = set() if ranks is None else self._unrestored.difference(ranks)

    def _storable(self, reply: Outcome, is_expected: bool) -> Outcome:
        if isinstance(reply, Failure):
            return reply
        if is_expected and not reply.tensors:
            return Failure("lost", "it has started anew")
        # An empty tensor can have a shape that overflows in safetensors, and a failed write would end the run.
        is_dense = all(tensor.numel() for tensor in reply.tensors.values())
        if reply.op != EXPORT or reply.nbytes > self._most_bytes or not is_dense:
            return Failure("rejected", "what it sent is no worker's state")
        return reply

    def _request(self, rank: int) -> Message:
        if self._source is None or (state := self._source.worker_state(rank)) is None:
            return Message(RESTORE, self._step)
        return Message(RESTORE, self._step, {"saved": torch.tensor(True), **state})

    def _turns(self, ranks: set[int]) -> list[list[int]]:
        size, ordered = max(1, BYTES_AT_ONCE // self._most_bytes), sorted(ranks)
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
