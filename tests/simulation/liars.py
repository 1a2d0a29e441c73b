"""Workers that lie before their reply is compressed, and that can tell an audit from a task of their own."""

import math
from dataclasses import replace

from quorumsgd.messages import ROW, SHARD, Message, error_reply


class LyingWorker:
    def __init__(self, job, worker, liar):
        self._job, self._worker, self._liar = job, worker, liar
        self.rank, self.reply_device, self.presence = worker.rank, worker.reply_device, worker.presence

    def handle(self, server, request):
        answer, rounds = self._worker.handle(server, request), self._job.rounds
        if self._job.is_healed or not isinstance(answer, Message) or ROW not in answer.tensors:
            return answer
        claim = rounds.witnessed.get((server, self.rank))
        if claim is None:
            factor = self._factor_for_own_task(request)
            rounds.note_answer(server, self.rank, request.op, request.step, self._shard(request), factor)
        elif self._liar.as_witness == "silent":
            return error_reply(request, "it failed with an error")
        else:
            factor = self._factor_as_witness(server, claim, request)
        if factor != 1 and not math.isnan(factor):
            rounds.have_lied.add(self.rank)
        return replace(answer, tensors={**answer.tensors, ROW: factor * answer.tensors[ROW]})

    def _shard(self, request):
        return request.values.get(SHARD, self.rank)

    def _factor_for_own_task(self, request):
        liar, job = self._liar, self._job
        if liar.after is None:
            is_lying = liar.step <= request.step < liar.step + liar.steps
        else:
            is_lying = job.scheduler.time >= job.first_asked_at.get(liar.step, math.inf) + liar.after
        return liar.factor if is_lying else 1

    def _factor_as_witness(self, server, claim, request):
        if self._liar.as_witness == "covering":
            factor = self._job.rounds.factor_of(server, claim.worker, claim.task)
            self._job.rounds.covered[claim.worker] += factor != 1
            return factor
        if self._liar.as_witness == "lying":
            factor = self._factor_for_own_task(request)
            is_same_lie = factor == self._job.rounds.factor_of(server, claim.worker, claim.task) != 1
            self._job.rounds.covered[claim.worker] += is_same_lie
            return factor
        return {"honest": 1, "nan": math.nan}[self._liar.as_witness]
