"""The audits that are under way. The server works through them beside the rounds, and peers take what it cannot."""

from collections.abc import Iterator, Set
from concurrent import futures
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from quorumsgd.hardware.devices import all_finite
from quorumsgd.link.plain import PlainLink
from quorumsgd.messages import ROW
from quorumsgd.ps.verify import audit
from quorumsgd.ps.verify.claim import Claim, Mismatch
from quorumsgd.ps.verify.recompute import Recomputer
from quorumsgd.ps.waves import Waves
from quorumsgd.task import Result

MOST_WAITING = 16  # audits, each of which holds a model and a result
FEW_AT_ONCE = 3  # audits, where a large model travels in pieces to save memory
SERVERS_EDGE = 2  # peers are asked only if that is this many times as quick, since they may collude


@dataclass(eq=False)
class OpenAudit:
    claim: Claim
    lengths: dict[str, float] | None  # if the usual lengths are to learn from it
    must_be_sure: bool  # then more peers must agree than could be its worker's accomplices
    is_for_the_server: bool = False
    witnesses: set[int] = field(default_factory=set)  # the peers that have been asked
    drawn_from: int = 0  # among how many the latest of them was drawn
    agreeing: int = 0
    chance_of_collusion: float = 1.0  # that all of those are accomplices
    disputes: list[Claim] = field(default_factory=list)  # the results of the others
    on_server: "futures.Future[list[Mismatch | None]] | None" = None  # of the claim, and then of each dispute

    @property
    def has_servers_verdict(self) -> bool:
        return self.on_server is not None and self.on_server.done()


class Finding(NamedTuple):
    claim: Claim
    mismatch: Mismatch | None
    chance_of_collusion: float = 0.0
    lengths: dict[str, float] | None = None


@dataclass
class Backlog:
    by: Literal["auto", "server", "peers"]
    recomputer: Recomputer
    thread: futures.Executor
    waves: Waves
    link: PlainLink  # a peer gets the very model that the worker had, and answers without a code
    spares_the_link: bool  # under `compress` or `shards`, where one such exchange costs as many bytes as a round
    spares_memory: bool = False
    computed: int = 0  # how many tasks have been repeated
    _open: list[OpenAudit] = field(default_factory=list)
    _server_seconds: float | None = None  # of its latest audit

    def add(self, opened: OpenAudit) -> None:
        self._open.append(opened)
        if self.by != "peers" or opened.is_for_the_server:
            self._give_to_server(opened)

    def ready(self, step: int) -> list[Finding]:
        """Return what is known by now. It waits only if a whole wave of audits has piled up."""
        findings = self._take_finished()
        most = FEW_AT_ONCE if self.spares_memory else MOST_WAITING
        while self._open and len(self._open) >= min(most, max(1, len(self.waves.idle()))):
            findings += self._advance(step, set())
        return findings

    def all(self, step: int) -> list[Finding]:
        findings, failed = self._take_finished(), set[int]()
        while self._open:
            findings += self._advance(step, failed)
        return findings

    def forget(self) -> None:
        for opened in self._open:
            if opened.on_server is not None:
                opened.on_server.cancel()
        self._open = []

    def _advance(self, step: int, failed: set[int]) -> list[Finding]:
        """Have the peers repeat a wave of tasks, or else wait for the server's next result."""
        self.waves.roster.caller.stop.check()
        peers = self.waves.idle() - self.waves.resting() - failed
        drawn = islice(self._draw_peers(peers), FEW_AT_ONCE if self.spares_memory else None)
        wave = dict(drawn) if self._are_peers_quicker() else {}
        if wave:
            return self._ask_peers(step, wave, failed) + self._take_finished()
        oldest = self._open[0]
        futures.wait([oldest.on_server or self._give_to_server(oldest)])
        return self._take_finished()

    def _are_peers_quicker(self) -> bool:
        if self.by != "auto":
            return self.by == "peers"
        peers_seconds = SERVERS_EDGE * self.waves.seconds_of_a_whole_task
        if self._server_seconds is None:
            futures.wait([self._open[0].on_server or self._give_to_server(self._open[0])], peers_seconds)
        if self._server_seconds is None:
            return True
        if self.spares_the_link:
            return self._server_seconds > peers_seconds
        waves = max(self._witnesses_needed(opened) - opened.agreeing for opened in self._open)
        return len(self._open) * self._server_seconds > waves * peers_seconds

    def _draw_peers(self, peers: Set[int]) -> Iterator[tuple[int, OpenAudit]]:
        """Each has fewer to draw from than the one before, and all its worker's accomplices may be among those."""
        free = set(peers)
        for opened in self._open:
            unasked = peers - opened.witnesses - {opened.claim.worker}
            are_enough = opened.agreeing + len(unasked) >= self._witnesses_needed(opened)
            if are_enough and not opened.is_for_the_server and unasked & free:
                opened.drawn_from = len(unasked & free)
                peer = audit.SECRET.choice(sorted(unasked & free))
                free.remove(peer)
                yield peer, opened

    def _ask_peers(self, step: int, wave: dict[int, OpenAudit], failed: set[int]) -> list[Finding]:
        tasks, findings = {peer: opened.claim.task for peer, opened in wave.items()}, []
        arrivals = self.waves.ask(step, tasks, self.link, self.link.spec, lambda: self.waves.seconds_of_a_whole_task)
        for peer, task, result in arrivals:
            opened = wave[peer]
            opened.witnesses.add(peer)
            if not isinstance(result, Result) or not all(map(all_finite, result.tensors.values())):
                failed.add(peer)
                continue
            self.computed += 1
            result = self._on_the_server(result, opened.claim)
            if not self.recomputer.agrees(opened.claim, result):
                opened.disputes.append(Claim(peer, task, result, self.link.gap(task, result.tensors[ROW])))
                opened.is_for_the_server = True
                self._give_to_server(opened)
                continue
            accomplices = max(0, self.waves.roster.liars_left() - 1 - opened.agreeing)
            opened.chance_of_collusion *= min(1, accomplices / opened.drawn_from)
            opened.agreeing += 1
            if opened.agreeing >= self._witnesses_needed(opened) and not opened.has_servers_verdict:
                findings.append(Finding(opened.claim, None, opened.chance_of_collusion, opened.lengths))
                self._close(opened)
        return findings

    def _witnesses_needed(self, opened: OpenAudit) -> int:
        """A peer that has given no result may be an accomplice that keeps quiet, or an honest one."""
        return max(1, self.waves.roster.liars_left()) if opened.must_be_sure else 1

    def _on_the_server(self, result: Result, like: Claim) -> Result:
        tensors = {name: result.tensors[name].to(each) for name, each in like.result.tensors.items()}
        return result._replace(tensors=tensors)

    def _give_to_server(self, opened: OpenAudit) -> "futures.Future[list[Mismatch | None]]":
        if opened.on_server is not None:
            opened.on_server.cancel()
        opened.on_server = self.thread.submit(self._recompute, [opened.claim, *opened.disputes])
        return opened.on_server

    def _recompute(self, claims: list[Claim]) -> list[Mismatch | None]:
        now = self.waves.roster.caller.now
        started = now()
        own = self.recomputer.result(claims[0].task)
        self._server_seconds = now() - started
        return [self.recomputer.mismatch(claim, own) for claim in claims]

    def _take_finished(self) -> list[Finding]:
        findings = []
        for opened in list(self._open):
            if opened.on_server is not None and opened.has_servers_verdict:
                mismatch, *others = opened.on_server.result()
                findings.append(Finding(opened.claim, mismatch, 0.0, opened.lengths))
                # A true answer to an audit says nothing of a peer's own work, since it can tell the two apart.
                findings += [each for each in map(Finding, opened.disputes, others) if each.mismatch is not None]
                self.computed += 1
                self._close(opened)
        return findings

    def _close(self, opened: OpenAudit) -> None:
        self._open.remove(opened)
        if opened.on_server is not None:
            opened.on_server.cancel()
