"""A site's end of the hand-over. It takes a model once enough servers have sent the same one."""

import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from blake3 import blake3

from quorumsgd.compute.learner import Learner
from quorumsgd.errors import cause
from quorumsgd.messages import Answer, Message, error_reply
from quorumsgd.record.parcel import DECLINED, FINAL_MODEL, KEPT, Parcel
from quorumsgd.transport.base import Service
from quorumsgd.transport.pieces import bytes_of


class Delivered(NamedTuple):
    state: dict[str, Any]  # a whole `state_dict`
    best: dict[str, Any] | None  # that of `keep_best`
    sha256: str  # of the server's file
    step: int
    chosen: str | None  # `plain` or `guarded`, after a vote


Keep = Callable[[Delivered], None]


class FinalModel:
    """It wraps the worker's service, since this errand must know which server asks, and may wait for the others."""

    def __init__(self, service: Service, learner: Learner, keep: Keep | None, needed: int, deadline: float) -> None:
        self._service, self._learner, self._keep = service, learner, keep
        self._needed, self._seconds = needed, deadline / 2  # the other half is for writing
        self._changed = threading.Condition()
        self._sent: dict[int, bytes] = {}  # a digest from each server, so that none can fill the memory or vote twice
        self._kept: bytes | None = None
        self._problem = "no server has sent it. The run has diverged, or this site was away or shut out."

    def presence(self, server: int, present: bool) -> None:
        self._service.presence(server, present)

    def handle(self, server: int, request: Message) -> Answer:
        if request.op != FINAL_MODEL:
            return self._service.handle(server, request)
        if self._keep is None:
            return Message(FINAL_MODEL, request.step, values={DECLINED: True})
        parcel = Parcel(self._learner)
        if not _is_sound(request, parcel):
            return error_reply(request, "it does not fit this site's model")
        with self._changed:
            digest = self._sent[server] = _digest_of(request)
            if digest != self._kept and list(self._sent.values()).count(digest) >= self._needed:
                try:
                    self._keep(_delivered(request, parcel))
                except Exception as error:
                    self._problem = cause(error)
                    return error_reply(request, "it could not keep it")  # its paths are its own affair
                self._kept = digest
                self._changed.notify_all()
            else:
                self._problem = f"fewer than {self._needed} servers have sent the same one."
            self._changed.wait_for(lambda: self._kept is not None, self._seconds)
            if self._kept != digest:
                return error_reply(request, f"fewer than {self._needed} servers have sent it this model")
        return Message(FINAL_MODEL, request.step, values={KEPT: True})

    def lack(self) -> str | None:
        """Wait for any writing to end, and say why a model that was wanted is not here."""
        with self._changed:
            return self._problem if self._keep is not None and self._kept is None else None


def _is_sound(request: Message, parcel: Parcel) -> bool:
    tensors, sha256 = request.tensors, request.values.get("sha256")
    return (
        tensors.keys() - {"best"} == {"model"}
        and all(map(parcel.fits, tensors.values()))
        and isinstance(sha256, str)
        and re.fullmatch("[0-9a-f]{64}", sha256) is not None
        and request.values.get("chosen") in (None, "plain", "guarded")
    )


def _digest_of(request: Message) -> bytes:
    digest = blake3(repr((request.step, request.values["sha256"], request.values.get("chosen"))).encode())
    for name in sorted(request.tensors):
        digest.update(bytes_of(request.tensors[name].contiguous()))
    return digest.digest()


def _delivered(request: Message, parcel: Parcel) -> Delivered:
    states = {name: parcel.unpacked(content) for name, content in request.tensors.items()}
    sha256, chosen = str(request.values["sha256"]), request.values.get("chosen")
    return Delivered(states["model"], states.get("best"), sha256, request.step, str(chosen) if chosen else None)
