"""Who a process is, how it proves that, and which job it belongs to."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import printable, shown
from quorumsgd.transport.certificates import Certificate
from quorumsgd.transport.frames import Refused, parse_object
from quorumsgd.transport.keys import Keyring
from quorumsgd.version import __version__

PROTOCOL = 7
WANTS_DESCRIPTION = {"wants": "the description of the data"}  # the identity of a worker that has none yet
SURVEY = "survey"  # the key of a description that asks for the site's summary
MOST_DESCRIPTION_BYTES = MOST_SUMMARY_BYTES = 1 << 21

Offer = Callable[[dict[str, Any]], Mapping[str, Any]]  # a site's answer to a description that asks for its summary


@dataclass(frozen=True)
class Credentials:
    me: Peer
    identity: Mapping[str, str]  # what must be equal on both sides: the model, the data and so on
    keys: Keyring | None = None  # for rpc
    certificate: Certificate | None = None  # for grpc
    description: Mapping[str, Any] | None = None  # of private data, which a server tells each site
    take_summary: Callable[[Peer, dict[str, Any]], None] | None = None  # of a server whose survey is under way
    among_servers: Mapping[str, str] = field(default_factory=dict)  # what must be equal between two servers too

    def identity_for(self, peer: Peer) -> Mapping[str, str]:
        return {**self.identity, **self.among_servers} if peer.role == "server" else self.identity

    def key_for(self, peer: Peer) -> bytes | None:
        return None if self.keys is None else self.keys[peer.slug]

    def difference(self, peer: Peer, theirs: Mapping[str, Any]) -> str:
        ours = self.identity_for(peer)
        different = [key for key in ours if theirs.get(key) != ours[key]]
        if "parameters" in different and len(different) > 1:
            different.remove("parameters")  # a mere consequence
        return "; ".join(
            f"{name} is {printable(str(other), 200)} on {peer}, but {own} on {self.me}"
            for key in different
            for name, other, own in _differing_parts(key, theirs.get(key), ours[key])
        )


def _differing_parts(key: str, theirs: Any, ours: str) -> list[tuple[str, Any, str]]:
    """Of one plug-in on both sides, return only the options."""
    with suppress(Refused):
        other, own = (parse_object(str(each).encode(errors="replace")) for each in (theirs, ours))
        if other.keys() == own.keys() and other.get("name") == own.get("name") and other != own:
            names = [name for name in own if other[name] != own[name]]
            return [(f"{key}.{name}", json.dumps(other[name]), json.dumps(own[name])) for name in names]
    return [(key, theirs, ours)]


def own_release() -> dict[str, Any]:
    return {"protocol": PROTOCOL, "version": __version__}


def check_release(theirs: Mapping[str, Any]) -> None:
    if theirs.get("protocol") != PROTOCOL:
        raise Refused(
            f"its protocol version is {shown(theirs.get('protocol'))} (quorumsgd {shown(theirs.get('version'))}), "
            f"and ours is {PROTOCOL} (quorumsgd {__version__}). Install the same release on both"
        )
