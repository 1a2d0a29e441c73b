"""Notes each round of a job with pooled shards: whose results it has used, and which of them were lies."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

from quorumsgd.ps.pool import PoolCollector
from quorumsgd.ps.round import Round
from quorumsgd.ps.verify.backlog import Backlog


@dataclass
class Played:
    step: int
    process: object
    banned_before: set
    workers: set = field(default_factory=set)
    liars: set = field(default_factory=set)
    is_complete: bool = False


class Rounds:
    def __init__(self, job):
        self._job, self._factors = job, {}
        self.played = {}  # by server, in order
        self.witnessed = {}  # by server and peer, the claim that it is being asked to repeat
        self.have_lied = set()
        self.covered = Counter()  # how often an accomplice has borne out each worker's lies

    def note_answer(self, server, worker, op, step, shard, factor):
        self._factors[server, worker, op, step, shard] = factor

    def factor_of(self, server, worker, task):
        return self._factors.get((server, worker, task.op, task.step, task.shard), 1)

    def forget_answers(self):
        self._factors.clear()

    def kept(self, server):
        """Return the rounds that the server's model is made of: the last at each step, unless it has been undone."""
        kept = []
        for played in self.played.get(server, []):
            kept = [each for each in kept if each.step < played.step] + [played] * played.is_complete
        return kept

    @contextmanager
    def watching(self):
        play, collect, ask_peers = Round.play, PoolCollector.collect, Backlog._ask_peers

        def watched_play(round_, step):
            server, process = self._server(), self._job.scheduler.current.process
            played = Played(step, process, self._job.banned_by(server))
            self.played.setdefault(server, []).append(played)
            record = play(round_, step)
            played.is_complete = True
            return record

        def watched_collect(collector, step, questions):
            groups, server = collect(collector, step, questions), self._server()
            for question, gathered in zip(questions, groups, strict=True):
                for shard in gathered.values:
                    self._note_result(server, gathered.worker_of(shard), question.op, step, shard)
            return groups

        def watched_ask_peers(backlog, step, wave, *others):
            claims = {(self._server(), peer): opened.claim for peer, opened in wave.items()}
            self.witnessed |= claims
            try:
                return ask_peers(backlog, step, wave, *others)
            finally:
                self.witnessed = {key: claim for key, claim in self.witnessed.items() if key not in claims}

        with (
            patch.object(Round, "play", watched_play),
            patch.object(PoolCollector, "collect", watched_collect),
            patch.object(Backlog, "_ask_peers", watched_ask_peers),
        ):
            yield

    def _note_result(self, server, worker, op, step, shard):
        played = self.played[server][-1]
        played.workers.add(worker)
        if worker < self._job.config.attackers or self._factors.get((server, worker, op, step, shard), 1) != 1:
            played.liars.add(worker)

    def _server(self):
        return int(self._job.scheduler.current.process.name.partition("-")[2])
