"""Draws a small job, and the faults that befall it."""

import math
import random
from dataclasses import dataclass, field

STEPS, DEADLINE = 8, 1.0
SECONDS = (0.3, 0.45, 0.95, 1.5, 4, 20, math.inf)  # around the deadline, the redial and the patience

# What can befall a process or its connections at some moment, and what can be wrong with its answers for a while.
MISHAPS = ("crash", "freeze", "partition", "dropped connection")
UNHELPFUL = ("error", "delay", "crash when asked")
LIES = ("reversed", "nan", "wrong shape", "wrong step")
PROVABLE = ("wrong shape", "wrong step")
# What can befall the whole job. It is then started again with --resume.
HALTS = ("signal", "signal to all", "servers killed", "power cut")


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str = ""  # such as "worker-2"
    step: int = 1  # it begins once a request of this step is sent,
    after: float = 0  # and so many seconds later
    seconds: float = math.inf  # until a restart, thaw or healing; or the length of a delay
    steps: int = 10**6  # for which answers are wrong
    op: str | None = None  # None is every op
    server: int | None = None  # None is towards every server


@dataclass(frozen=True)
class Schedule:
    keys: dict
    faults: list = field(default_factory=list)
    seed: int = 0
    is_tolerable: bool = True  # it has at most f faulty workers and f_servers faulty servers
    faulty_servers: frozenset = frozenset()


def draw(seed):
    chance = random.Random(seed)
    keys = _draw_job(chance)
    workers, servers = keys["workers"], keys.get("servers", 1)
    ranks = range(keys["f"]) if "attack" in keys else chance.sample(range(workers), keys["f"])
    faults = [_worker_fault(chance, rank, servers, may_lie=True) for rank in ranks for _ in range(chance.randint(1, 3))]
    faulty_servers = set()
    if servers > 1 and chance.random() < 0.7:
        faulty_servers.add(servers - 1 if "server_attack" in keys else chance.randrange(servers))
        faults += [_server_fault(chance, min(faulty_servers), keys) for _ in range(chance.randint(1, 2))]
    faults += [Fault(chance.choice(HALTS), **_moment(chance)) for _ in range(chance.choice([0, 0, 1, 1, 2]))]
    if chance.random() < 0.1:  # a fault of the network, which makes no worker a faulty one
        faults.append(Fault("dropped connection", f"worker-{chance.randrange(workers)}", **_moment(chance), server=0))
    is_tolerable = chance.random() < (0.75 if keys["f"] else 0.2)
    if not is_tolerable:
        for _ in range(chance.randint(1, 3)):
            faults.append(_worker_fault(chance, chance.randrange(workers), servers, may_lie=False))
        if servers > 1 and chance.random() < 0.5:
            faults.append(
                Fault("crash", f"server-{chance.randrange(servers)}", **_moment(chance), seconds=chance.choice(SECONDS))
            )
    if chance.random() < 0.2:
        keys["audit"] = 1
    elif chance.random() < 0.3:
        keys["compress"] = chance.choice(["int8", "int4", {"name": "top_k", "share": 0.5}])
    if chance.random() < 0.1:
        faults += _long_steps(chance, keys, ranks)
    if servers > 1 and seed % 4 == 0:
        keys |= {"keep_best": "lottery", "eval_every": chance.choice([1, 2]), "early_stop": chance.choice([1, 2])}
        faults += [_false_votes(chance, rank, servers) for rank in faulty_servers]
    return Schedule(keys, faults, seed, is_tolerable, frozenset(faulty_servers))


def _draw_job(chance):
    workers, f = chance.choice([(2, 0), (3, 0), (3, 1), (4, 1), (4, 1), (5, 1), (5, 2)])
    keys = {"workers": workers, "f": f, "min_f": 0, "checkpoint_every": chance.choice([2, 3, 3, 0])}
    keys["data"] = {"scale": chance.choice([1, 1, 1e5])}
    keys["method"] = chance.choice(["sgd", "sgd", "sgd", "sam", {"name": "local_sgd", "local_steps": 1}])
    if (workers, f) == (5, 1) and isinstance(keys["method"], dict):
        keys["method"] = keys["method"] | {"fraction": 0.8}
    elif workers > 3 * f and chance.random() < 0.3:
        del keys["min_f"]  # so it is f
    if f and chance.random() < 0.2:
        keys["attack"] = chance.choice(["ipm", "stale"])
    if chance.random() < 0.2:
        keys["grace"] = 3
    if workers < 5 and chance.random() < 0.3:
        keys |= {"servers": 4, "f_servers": 1, "agree_every": chance.choice([1, 1, 3])}
        if chance.random() < 0.3:
            keys["server_attack"] = "reverse"
    return keys


def _long_steps(chance, keys, faulty_ranks):
    """For one step all workers compute for longer than the deadline, and the faulty ones for any time."""
    step, usual = chance.randint(1, STEPS), chance.choice([1.5, 4, 20])
    seconds = {rank: usual * chance.uniform(1, 2) for rank in range(keys["workers"])}
    seconds |= {rank: chance.choice(SECONDS) for rank in faulty_ranks}
    return [Fault("long step", f"worker-{rank}", step, seconds=each, steps=1) for rank, each in seconds.items()]


def _moment(chance):
    return {"step": chance.randint(1, STEPS), "after": chance.choice([0, chance.uniform(0, 0.3)])}


def _spell(chance, ops):
    return {"seconds": chance.choice(SECONDS), "steps": chance.choice([1, 3, 10**6]), "op": chance.choice(ops)}


def _worker_fault(chance, rank, servers, may_lie):
    kind = chance.choice([*MISHAPS, "crash", *UNHELPFUL, *((*LIES, "nan batch") if may_lie else ())])
    spell = _spell(chance, [None, None, "export", "restore", "training"])
    server = chance.choice([None, chance.randrange(servers)])
    return Fault(kind, f"worker-{rank}", **_moment(chance), **spell, server=server)


def _false_votes(chance, rank, servers):
    kind, server = chance.choice(["reversed", "reversed", "error", "delay"]), chance.choice([None, *range(servers)])
    return Fault(kind, f"server-{rank}", seconds=chance.choice(SECONDS), op="vote", server=server)


def _server_fault(chance, rank, keys):
    kind = chance.choice([*MISHAPS, "crash", *UNHELPFUL, *LIES])
    spell = _spell(chance, [None, None, "status", "model", "state"])
    server = chance.choice([None, chance.randrange(keys["servers"])])
    return Fault(kind, f"server-{rank}", **_moment(chance), **spell, server=server)
