"""The compressing link while shards move between workers."""

import random

import pytest
import torch

from quorumsgd.link.codecs.int4 import Int4
from quorumsgd.link.codecs.top_k import TopK
from quorumsgd.link.ef21 import ROW_ESTIMATE, Ef21Link, Ef21Service
from quorumsgd.messages import ROW, Message
from quorumsgd.task import Form, Result, Spec, Task
from quorumsgd.transport.base import as_outcome

WORKERS, LENGTH = 4, 100
SPEC, CPU = Spec(WORKERS, 0, {"grad": Form({ROW: LENGTH})}, torch.float32), torch.device("cpu")


def noise(seed):
    return torch.randn(LENGTH, generator=torch.Generator().manual_seed(seed))


def gradient(parameters, step, shard):
    return parameters.sin() + noise(1000 * step + shard)


class Worker:
    def __init__(self, rank):
        self.rank, self.lie = rank, 0.0

    def handle(self, server, request):
        task = Task.asked_by(request, self.rank)
        row = gradient(task.tensors["parameters"], task.step, task.shard) + self.lie
        return Message(request.op, request.step, {ROW: row})


class Job:
    def __init__(self, codec):
        self.codec, self.connections = codec, dict.fromkeys(range(WORKERS), 0)
        self.link = Ef21Link(SPEC, codec, CPU, lambda: self.connections, lambda op, shard: self.rows[shard])
        self.services = [Ef21Service(Worker(rank), SPEC, codec, CPU) for rank in range(WORKERS)]
        self.rows, self.step, self.whole_estimates = torch.empty(WORKERS, LENGTH), 1, 0

    def wave(self, shards, lie=0.0, is_late=False, whole=()):
        """`shards` is by rank."""
        model = {"parameters": noise(-self.step)}
        requests, tasks = self.link.send({rank: Task("grad", self.step, shards[rank], model) for rank in shards}, whole)
        self.whole_estimates += sum(ROW_ESTIMATE in request.tensors for request in requests.values())
        for rank, request in requests.items():
            self.services[rank].worker.lie = lie
            reply = as_outcome(self.services[rank].handle(0, request))
            for _, result in self.link.receive(tasks, [] if is_late else [(rank, reply)]):
                arrived = self.link.as_if_sent(rank, tasks[rank], result) if rank in whole else result
                assert ROW in arrived.tensors

    def commit(self, shards=range(WORKERS)):
        self.link.commit({"grad": shards})
        self.step += 1

    def restart(self, rank):
        self.services[rank] = Ef21Service(Worker(rank), SPEC, self.codec, CPU)
        self.connections[rank] += 1

    def held_by(self, rank):
        return set(self.services[rank]._mirrors[0, "grad"].rows)


def rows_by_hand(codec, steps):
    """Return, by step, the rows of EF21 in both directions."""
    model, rows, by_step = noise(-1), torch.zeros(WORKERS, LENGTH), {}
    for step in range(1, steps + 1):
        if step > 1:  # the first model travels whole
            codec.decode(codec.encode(noise(-step), model), model, out=model)
        for shard, row in enumerate(rows):
            codec.decode(codec.encode(gradient(model, step, shard), row), row, out=row)
        by_step[step] = rows.clone()
    return by_step


@pytest.mark.parametrize("codec", [Int4(), TopK(share=0.1)], ids=repr)
@pytest.mark.parametrize("seed", range(5))
def test_the_rows_have_the_same_bits_whoever_computes_and_whatever_is_discarded(codec, seed):
    job, draw, expected = Job(codec), random.Random(seed), rows_by_hand(codec, 20)
    saved = job.step, job.link.state_dict()
    for _ in range(20):
        for shard in draw.sample(range(WORKERS), WORKERS):
            while draw.random() < 0.3:
                job.wave({draw.randrange(WORKERS): shard}, lie=1.0, is_late=draw.random() < 0.5)
            if draw.random() < 0.1:
                job.restart(draw.randrange(WORKERS))
            rank = draw.choice([shard, 0, draw.randrange(WORKERS)])
            job.wave({rank: shard}, whole=[rank] * (draw.random() < 0.1))
        assert job.rows.equal(expected[job.step])
        job.commit()
        if draw.random() < 0.2:
            saved = job.step, job.link.state_dict()
        elif draw.random() < 0.1:
            job.step = saved[0]
            job.link.load_state_dict(saved[1])


def test_a_worker_gets_each_estimate_once_for_as_long_as_it_stands_in_and_frees_it_afterwards():
    job, own = Job(Int4()), {rank: rank for rank in range(WORKERS)}
    job.wave(own)
    job.commit()
    for shards in [(0, 2, 3), (3, 2, 0), (0,), (2,), (2,), (0, 2, 3)]:  # not every round asks for every shard
        for shard in shards:
            job.wave({0: shard})
        job.commit(shards)
    assert (job.whole_estimates, job.held_by(0)) == (2, {None, 2, 3})
    for _ in range(2):
        job.wave(own)
        job.commit()
    assert (job.whole_estimates, job.held_by(0)) == (4, {None})


def test_workers_on_their_own_shards_share_one_request():
    job, model = Job(Int4()), {"parameters": noise(0)}
    job.wave({rank: rank for rank in range(WORKERS)})
    job.commit()
    requests, _ = job.link.send({rank: Task("grad", 2, rank, model) for rank in range(WORKERS)})
    assert len({id(request) for request in requests.values()}) == 1


def test_a_gap_outlasts_its_round_and_a_rollback():
    job = Job(Int4())
    start = job.link.state_dict()
    job.wave({0: 1})
    job.commit([1])
    _, tasks = job.link.send({2: Task("grad", 2, 1, {"parameters": noise(-2)})})
    honest = gradient(tasks[2].tensors["parameters"], 2, 1)
    job.link.as_if_sent(2, tasks[2], Result({ROW: honest}))
    gap = job.link.gap(tasks[2], job.rows[1])
    job.commit([1])
    job.wave({0: 1})
    job.link.load_state_dict(start)
    assert not gap(honest).any()
    assert 0.5 < gap(honest + 1).norm() / LENGTH**0.5 <= 1
