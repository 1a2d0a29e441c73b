"""What each shard does on the first one's orders. A lone server whose rounds go in pieces gives them to itself."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quorumsgd.aggregators.base import Aggregate
from quorumsgd.aggregators.rows import Rows
from quorumsgd.link.columns import width_of
from quorumsgd.link.piecework import PARAMETERS, ModelPieces
from quorumsgd.messages import ROW, Failure, Message, Tensors, is_plain_op
from quorumsgd.ps.matrices import ReplyMatrices, new_matrix
from quorumsgd.ps.pace import TIMES_THE_MEDIAN
from quorumsgd.ps.reduce import rule_threads
from quorumsgd.ps.replies import Gathered
from quorumsgd.ps.shards.carriers import LEADER, Carrier, CodedCarrier, PlainCarrier
from quorumsgd.ps.shards.courier import Courier
from quorumsgd.ps.shards.excerpts import excerpt
from quorumsgd.ps.shards.orders import EVIDENCE, Report
from quorumsgd.ps.shards.sinks import WINDOW, IntoMatrix, RunningMean, Sink
from quorumsgd.ps.shards.stored import StoredColumns
from quorumsgd.ps.shards.traces import Projection, Trace
from quorumsgd.ps.trainee import Trainee
from quorumsgd.transport.caller import POLL_SECONDS, Caller
from quorumsgd.transport.dialogues import Dialogue, Dialogues, Patience

Work = Sequence[Sequence[int]]  # pairs of a worker and a shard of the data


@dataclass
class Keeper:
    owner: int
    length: int  # of the whole model
    trainees: Sequence[Trainee]  # the second is a vote's plain model
    caller: Caller
    carrier: Carrier
    matrices: ReplyMatrices
    stored: StoredColumns
    way_to_audits: ModelPieces | Courier | None  # on the first shard, or the way there
    clip_grad_norm: float | None  # unless the optimizer has all columns, and sees to that
    projection: Projection | None = None  # once the first shard has drawn the secret
    aggregate: Aggregate | None = None  # of the step under way
    _rows: dict[str, Gathered | RunningMean] = field(default_factory=dict)  # by op
    _window: Tensor | None = None
    _steps_optimizer: bool = False  # whether the method does, so that the next model can be guessed
    _missed_since: dict[int, float] = field(default_factory=dict)

    def begin_audits(self, secret: int) -> Report:
        self.projection = Projection(secret, self.owner, self.carrier.stripe)
        return Report()

    def spread(self, op: str, step: int, work: Work, afresh: Sequence[int], seconds: float) -> Report:
        """Deliver the parameters to the workers, and for audits to the first shard."""
        self._await([worker for worker, _ in work])
        for worker in afresh:
            self.carrier.forget(worker, op)
        pieces = self.carrier.offer(op, step, self._trainee(op).learner.snapshot()[PARAMETERS])
        if isinstance(self.way_to_audits, ModelPieces):
            for piece in pieces:
                self.way_to_audits.take_from(piece.request(op, step))
        self._send_for_audits(op, step)
        deliveries = {worker: self.carrier.delivery(op, step, worker, shard) for worker, shard in work}
        facts = self._hold(op, deliveries, seconds)
        if isinstance(self.way_to_audits, Courier):
            self.way_to_audits.finish()
        return Report(facts | {"tags": [piece.tag for piece in pieces]})

    def fetch(self, op: str, step: int, work: Work, asked: Sequence[int], seconds: float) -> Report:
        """Collect the rows in a matrix."""
        gathered = self._rows[op] = self.matrices.empty(op, asked)
        facts = self._collect(op, step, work, IntoMatrix(self.carrier.pieces, gathered), seconds)
        squares = np.zeros(len(work))
        if self.projection is not None:
            places = np.array([gathered.place_of(shard) for _, shard in work], np.intp)
            origin = gathered.matrix(ROW).new_zeros(width_of(self.carrier.stripe))
            squares = Rows.of(gathered.matrix(ROW), places).raw_distances_to(origin)  # some may not have come
        return Report(facts, {"squares": torch.from_numpy(squares)})

    def add_up(self, op: str, step: int, work: Work, shares: Sequence[float], seconds: float) -> Report:
        """Take the rows' mean as they come, and send each piece of the model that would follow from it."""
        self._rows.pop(op, None)  # frees the last mean
        shards, pieces, guess = [shard for _, shard in work], self.carrier.pieces, partial(self._guess, op, step)
        if self._window is None or len(self._window) < WINDOW * len(work):
            learner = self._trainee(op).learner
            self._window = new_matrix(WINDOW * len(work), width_of(pieces[0]), learner.dtype, learner.device)
        mean = self._rows[op] = RunningMean(pieces, shards, np.array(shares), self._window, self.projection, guess)
        facts = self._collect(op, step, work, mean, seconds)
        sums = {"squares": mean.squares, "distances_and_dots": mean.distances_and_dots}
        return Report(facts, {name: torch.from_numpy(each) for name, each in sums.items()})

    def give_evidence(self, op: str, shard: int, number: int) -> Report:
        """Give what an audit needs of a row that has just been collected. The round does not wait for it to travel."""
        evidence = self._evidence(self._rows[op], op, shard)
        if not isinstance(self.way_to_audits, Courier):
            return Report(tensors=evidence)
        self.way_to_audits.send([Message(EVIDENCE, number, evidence)])
        return Report()

    def reduce(
        self,
        op: str,
        step: int,
        ranks: Sequence[int],
        f: int,
        weights: Sequence[float] | None,
        sizes: Sequence[float] | None,
        is_judged: bool,
    ) -> Report:
        """Apply the rule to the rows of these ranks, unless they have been added up already."""
        rows, trainee, sums = self._rows[op], self._trainee(op), {}
        if isinstance(rows, RunningMean):
            result = Aggregate(rows.mean)
        else:
            rows.values, rows.f = {rank: {} for rank in ranks}, f
            reducers = replace(trainee.reducers, sizes=None if sizes is None else lambda _: np.array(sizes))
            with rule_threads():
                result = reducers.reduce(rows, step, ROW, None if weights is None else np.array(weights))
                if is_judged:
                    sums["distances_and_dots"] = torch.from_numpy(rows.rows(ROW).distances_and_dots(result.vector))
        self.aggregate = replace(result, vector=trainee.momentum.smoothed(ROW, result.vector))
        return Report(tensors=sums)

    def update(self, op: str, step: int, seed: int) -> Report:
        assert self.aggregate is not None
        trainee, vector = self._trainee(op), self.aggregate.vector
        if self.clip_grad_norm is not None:
            norm = Rows.of(vector[None], checked=True, slices=trainee.reducers.slices).norms()[0]
            vector = vector * min(1.0, self.clip_grad_norm / (norm + 1e-6))  # as torch's clip_grad_norm_
        trainee.optimizer.apply(vector, step, seed)
        self._steps_optimizer = True
        return Report()

    def subtract(self, op: str, rate: float) -> Report:
        assert self.aggregate is not None
        self._trainee(op).learner.subtract(rate * self.aggregate.vector)
        return Report()

    def commit(self, op: str) -> Report:
        self._trainee(op).commit({})
        self.aggregate = None
        return Report()

    def commit_link(self, counted: Mapping[str, Sequence[int]]) -> Report:
        assert isinstance(self.carrier, CodedCarrier)
        self.carrier.link.commit(counted)
        return Report()

    def give_parameters(self, is_plain: bool) -> Report:
        return Report(tensors={PARAMETERS: self.trainees[is_plain].learner.snapshot()[PARAMETERS]})

    def save(self, run: str, is_durable: bool, kept: Sequence[str]) -> Report:
        self.stored.remove_all_but(kept)
        return Report({"name": self.stored.save(run, is_durable)})

    def tidy(self, kept: Sequence[str]) -> Report:
        self.stored.remove_all_but(kept)
        return Report()

    def look_for(self, names: Sequence[str]) -> Report:
        return Report({"names": self.stored.sound_among(names)})

    def give_part(self, name: str) -> Report:
        return Report(tensors=self.stored.read(name))

    def load(self, name: str | None, tensors: Tensors) -> Report:
        """Take over these tensors and those of a stored part. What they lack is as it was at the start."""
        self.stored.load({**tensors, **(self.stored.read(name) if name else {})})
        if isinstance(self.way_to_audits, Courier):
            self.way_to_audits.begin_anew()
        for op in self.matrices.spec.forms:
            self.carrier.forget(LEADER, op)
        return Report()

    def _trainee(self, op: str) -> Trainee:
        return self.trainees[is_plain_op(op)]

    def _evidence(self, rows: Gathered | RunningMean, op: str, shard: int) -> Tensors:
        if isinstance(rows, RunningMean):
            return rows.traces[shard].tensors()
        row = rows.tensors_of(shard)[ROW]
        if isinstance(self.carrier, CodedCarrier):
            return excerpt(row, *self.carrier.link.code_and_estimate(op, shard), self.length)
        assert self.projection is not None
        return Trace(self.projection).add(row).tensors()

    def _await(self, workers: Sequence[int]) -> None:
        """They have reached the first shard, and may be about to reach this one. Each absence is waited for once."""
        caller, connected = self.caller, self.caller.connected()
        self._missed_since = {rank: since for rank, since in self._missed_since.items() if rank not in connected}
        while absent := set(workers) - caller.connected():
            latest = max(self._missed_since.setdefault(rank, caller.now()) for rank in absent)
            if not self.owner or caller.now() > latest + caller.deadline:
                break
            caller.wait(POLL_SECONDS)
        self._note_connections()

    def _note_connections(self) -> None:
        idle = self.caller.idle_connections()
        for rank in self.carrier.connections.keys() - idle.keys() - {LEADER}:
            del self.carrier.connections[rank]
        self.carrier.connections.update({**idle, LEADER: 0})
        if self.owner:  # only the first shard keeps records
            self.caller.take_changes()
            self.caller.take_timings()

    def _collect(self, op: str, step: int, work: Work, sink: Sink, seconds: float) -> dict[str, object]:
        self._note_connections()
        shards_of: dict[int, list[int]] = {}
        for worker, shard in work:
            shards_of.setdefault(worker, []).append(shard)
        collect = partial(self.carrier.collection, op, step, sink=sink)
        facts = self._hold(op, {worker: collect(worker, shards) for worker, shards in shards_of.items()}, seconds)
        return facts | {"overflows": _listed(sink.overflows)}

    def _hold(self, op: str, by_worker: Mapping[int, Dialogue], seconds: float) -> dict[str, object]:
        # Each shard begins with another worker, or all would crowd onto one worker's link at a time.
        workers, first = sorted(by_worker), len(by_worker) * self.carrier.stripe.start // self.length
        in_turn = {worker: by_worker[worker] for worker in workers[first:] + workers[:first]}
        dialogues = Dialogues(self.caller, in_turn, Patience(seconds, TIMES_THE_MEDIAN))
        dialogues.hold()
        for worker in dialogues.failures:
            self.carrier.forget(worker, op)
        traffic = {"sent": dialogues.bytes_sent, "received": dialogues.bytes_received}
        return {"failures": _listed(dialogues.failures), "seconds": dialogues.typical_seconds(), **traffic}

    def _guess(self, op: str, step: int, piece: int, mean: Tensor) -> None:
        """The step may yet fail or be undone. Then `spread` finds other parameters, and sends those."""
        trainee, columns = self._trainee(op), self.carrier.pieces[piece]
        if self._steps_optimizer and self.clip_grad_norm is None and trainee.optimizer.previews_columns:
            assert isinstance(self.carrier, PlainCarrier)
            gradient = trainee.momentum.preview(ROW, mean, columns)
            self.carrier.offer_piece(op, piece, trainee.optimizer.preview_columns(gradient, columns, step))
            self._send_for_audits(op, step)

    def _send_for_audits(self, op: str, step: int) -> None:
        if isinstance(self.way_to_audits, Courier):
            self.way_to_audits.send(self.carrier.delivery(op, step, LEADER, 0))


def _listed(failures: Mapping[int, Failure]) -> list[object]:
    return [[key, astuple(failure)] for key, failure in failures.items()]
