"""How much each message of a job may hold. A transport stores nothing beyond that."""

from functools import cached_property

from quorumsgd.link.piecework import WIDTH
from quorumsgd.messages import EXPORT, FORGE, Message
from quorumsgd.plan.plan import Plan
from quorumsgd.ps.replicas.published_states import MODEL, STATE
from quorumsgd.transport.pieces import NO_TENSORS, Limit

WIDEST_NUMBER = 8  # bytes
RULE_NUMBERS_FOR_A_WORKER = 4096
NUMBERS_IN_A_RECORD = 64
RULE_ROWS_FOR_A_WORKER, RULE_ROWS, RULE_BYTES = 16, 64, 1 << 26  # a rule's state may have the sum of these


class Limits:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._forms, self._itemsize = plan, plan.spec.forms, plan.learner.dtype.itemsize
        self._row_numbers = sum(form.length for form in self._forms.values())
        self._segments = sum(len(form.segments) for form in self._forms.values())
        self.by_role = {"worker": self.of_a_workers_reply, "server": self.of_a_servers_reply}

    @cached_property
    def worker_state_bytes(self) -> int:
        plan, attacks = self._plan, [campaign.attack for campaign in self._plan.campaigns]
        rows, spare = 2 + max(each.state_rows for each in attacks), max(each.spare_state_bytes for each in attacks)
        kept = plan.method.kept_numbers(plan.job) * len(plan.for_each_model)
        return self._itemsize * (rows * self._row_numbers + kept) + spare * self._segments

    @cached_property
    def rule_state_bytes(self) -> int:
        """For each segment."""
        workers = self._plan.config.workers
        rows = (RULE_ROWS_FOR_A_WORKER * workers + RULE_ROWS) * self._row_numbers * self._itemsize
        of_pairs = WIDEST_NUMBER * workers * (RULE_NUMBERS_FOR_A_WORKER + workers)
        return rows + of_pairs + RULE_BYTES if self._plan.chain.keeps_state else 0

    def of_a_workers_reply(self, request: Message) -> Limit:
        if form := self._forms.get(request.op):
            if self._plan.codec is None and isinstance(width := request.values.get(WIDTH), int):
                return Limit(self._itemsize * width, 1)
            whole, codec = Limit(self._itemsize * sum(form.lengths.values()), len(form.lengths)), self._plan.codec
            if codec is None or not form.segments:
                return whole
            return Limit(whole.nbytes + codec.nbytes(form.length), whole.tensors + len(codec.layout(form.length)))
        if request.op == FORGE:
            return Limit(self._itemsize * self._plan.config.attackers * self._row_numbers, 1)
        return Limit(self.worker_state_bytes) if request.op == EXPORT else NO_TENSORS

    def of_a_servers_reply(self, request: Message) -> Limit:
        learner, after = self._plan.learner, request.values.get("after")
        if self._plan.config.shards > 1:  # they trust each other
            return self.of_a_request
        if request.op == MODEL:
            return Limit(self._itemsize * (learner.size + sum(learner.buffer_lengths.values())), 2)
        if request.op == STATE and isinstance(after, int):
            return Limit(self.of_a_request.nbytes + WIDEST_NUMBER * NUMBERS_IN_A_RECORD * (request.step - after))
        return NO_TENSORS

    @cached_property
    def of_a_request(self) -> Limit:
        """A loose bound on all that a server keeps: the model, the optimizer, and a row and more for each worker."""
        plan, workers = self._plan, self._plan.config.workers
        for_each_worker = self._row_numbers + RULE_NUMBERS_FOR_A_WORKER + workers
        numbers = 2 * plan.learner.numbers_with_optimizer() + (workers + 2) * for_each_worker
        states = self.worker_state_bytes + self.rule_state_bytes * self._segments
        return Limit(WIDEST_NUMBER * (numbers + 2 * sum(map(len, plan.job.shares))) + states)

    @property
    def of_a_servers_request(self) -> Limit:
        return self.of_a_request if self._plan.config.shards > 1 else NO_TENSORS

    def largest_reply_of(self, role: str) -> int:
        if role == "server":
            return self.of_a_servers_reply(
                Message(STATE, min(self._plan.config.steps, 10**6), values={"after": 0})
            ).nbytes
        return max(self.of_a_workers_reply(Message(op, 0)).nbytes for op in (*self._forms, FORGE, EXPORT))
