"""The server's end of RPC. A reply belongs to the peer that was called, so nobody votes twice."""

from collections.abc import Sequence

from quorumsgd.config.cluster import Peer
from quorumsgd.messages import Message
from quorumsgd.transport.base import Locate, Reply
from quorumsgd.transport.credentials import Credentials
from quorumsgd.transport.frames import Frame, encode
from quorumsgd.transport.queued import QueuedTransport
from quorumsgd.transport.tensorpipe.agent import MOST_IDS, Agent
from quorumsgd.transport.tensorpipe.link import Connection, Link


class RpcTransport(QueuedTransport[Connection, Frame]):
    def __init__(
        self,
        agent: Agent,
        credentials: Credentials,
        peers: Sequence[Peer],
        locate: Locate,
        deadline: float,
        ids: int = MOST_IDS,
    ) -> None:
        super().__init__()
        self._links = {
            peer.rank: Link(agent, credentials, peer, locate, deadline, ids // len(peers), self.report)
            for peer in peers
        }

    def pack(self, request: Message) -> Frame:
        return encode(request)

    def put(self, line: Connection, request: Frame) -> None:
        peer = line.handshake.peer.rank
        line.ask(request, lambda outcome: self.report(Reply(peer, outcome, self.clock.now()), line))

    def drop(self, peer: int, reason: str) -> None:
        self._links[peer].drop(self.lines[peer], reason)

    def absence(self, peer: int) -> str:
        return self._links[peer].absence

    def close(self, finished: bool) -> None:
        for link in self._links.values():
            link.close(finished)
