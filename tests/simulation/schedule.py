"""Draws a small job, and the faults that befall it."""

import math
import random
from dataclasses import dataclass, field, replace

STEPS, POOLED_STEPS, DEADLINE = 8, 10, 1.0
SECONDS = (0.3, 0.45, 0.95, 1.5, 4, 20, math.inf)  # around the deadline, the redial and the patience

# What can befall a process or its connections at some moment, and what can be wrong with its answers for a while.
MISHAPS = ("crash", "freeze", "partition", "dropped connection")
UNHELPFUL = ("error", "delay", "crash when asked")
LIES = ("reversed", "nan", "wrong shape", "wrong step")
PROVABLE = ("wrong shape", "wrong step")
# What can befall the whole job. It is then started again with --resume.
HALTS = ("signal", "signal to all", "servers killed", "power cut")
# How a liar repeats another worker's task. One that is covering bears out every claim, be it true or false.
WITNESSES = ("covering", "lying", "honest", "silent", "nan")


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
    bans: int = 0  # if above 0, it begins once so many bans are on disk, whatever the step
    changes: int | None = None  # if set, it comes after so many more changes to files, in place of `after`


@dataclass(frozen=True)
class Liar:
    rank: int
    factor: float  # by which it multiplies its rows
    step: int = 1  # it lies in the tasks of this step and later ones,
    after: float | None = None  # or in all tasks, from so many seconds after that step was first asked for
    steps: float = math.inf
    as_witness: str = "honest"  # one of WITNESSES

    @property
    def is_steady(self):
        return self.steps == math.inf


@dataclass(frozen=True)
class Schedule:
    keys: dict
    faults: list = field(default_factory=list)
    seed: int = 0
    # It has at most f_servers faulty servers, and at most f faulty workers; if pooled, at most f liars and a sound one.
    is_tolerable: bool = True
    faulty_servers: frozenset = frozenset()
    # Only where the shards are pooled:
    liars: list = field(default_factory=list)
    audit_seconds: float = 0.01  # that the server takes to repeat a task. A worker takes 0.1
    background_seconds: float = 0  # before each evaluation, commit or audit begins

    @property
    def is_pooled(self):
        return self.keys.get("rule") == "auto" and not self.is_voted

    @property
    def is_voted(self):
        return self.keys.get("audit") is False


def draw(seed):
    if seed % 2:
        return draw_pooled(seed)
    schedule = draw_with_rule(seed)
    keys = schedule.keys
    if seed % 4 and keys["f"] and keys["method"] != "sam" and not keys.keys() & {"servers", "audit"}:
        return replace(schedule, keys=keys | {"rule": "auto", "audit": False})
    return schedule


def draw_with_rule(seed):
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


def draw_pooled(seed):
    chance = random.Random(seed)
    keys = _draw_pooled_job(chance)
    workers, f, servers = keys["workers"], keys["f"], keys.get("servers", 1)
    *others, sound = range(workers) if "attack" in keys else chance.sample(range(workers), workers)
    is_tolerable = chance.random() < 0.85

    false_ranks = others[: f + (f > 0 and not is_tolerable and chance.random() < 0.3)]
    liars = [] if "attack" in keys else _draw_liars(chance, false_ranks)
    faults = []
    for rank in others:
        for _ in range(chance.choice([0, 0, 1] if rank in false_ranks else [0, 1, 1, 2])):
            faults.append(_pooled_fault(chance, rank, servers, may_overflow=rank in others[:f]))
    if not is_tolerable:
        faults += [_pooled_fault(chance, sound, servers, may_overflow=False) for _ in range(chance.randint(1, 2))]
    elif chance.random() < 0.25:
        kind, seconds = chance.choice([*MISHAPS, "evicted"]), chance.choice(SECONDS[:5])
        faults.append(Fault(kind, f"worker-{sound}", **_moment(chance, POOLED_STEPS), seconds=seconds))
    if chance.random() < 0.1:
        faults += _long_steps(chance, keys, others[: chance.randint(0, len(others))])

    faulty_servers = set()
    if servers > 1 and chance.random() < 0.7:
        faulty_servers.add(servers - 1 if "server_attack" in keys else chance.randrange(servers))
        faults += [_server_fault(chance, min(faulty_servers), keys) for _ in range(chance.randint(1, 2))]
    faults += [_pooled_halt(chance, len(false_ranks), servers) for _ in range(chance.choice([0, 0, 1, 1, 2, 3]))]
    audit_seconds = chance.choice([0.01, 0.01, 0.1, 0.5, 2]) if servers == 1 else 0.01
    background_seconds = chance.choice([0, 0, 0.05, 0.3]) if servers == 1 else 0
    faulty = frozenset(faulty_servers)
    return Schedule(keys, faults, seed, is_tolerable, faulty, liars, audit_seconds, background_seconds)


def _draw_pooled_job(chance):
    workers = chance.choice([2, 3, 3, 4, 4, 5])
    f = 0 if chance.random() < 0.2 else chance.choice([workers - 1, chance.randint(1, workers - 1)])
    keys = {"rule": "auto", "steps": POOLED_STEPS, "workers": workers, "f": f}
    keys["checkpoint_every"] = chance.choice([2, 3, 3, 0])
    local_sgd = {"name": "local_sgd", "local_steps": 1, "fraction": chance.choice([1, 0.6])}
    keys["method"] = chance.choice(["sgd", "sgd", "sgd", "sam", local_sgd])
    if f:
        keys["audit"] = {"by": chance.choice(["server", "peers", "auto"])}
    if f and chance.random() < 0.1:
        keys["attack"] = chance.choice(["sign_flip", "ipm"])
    if chance.random() < 0.3:
        keys["compress"] = chance.choice(["int8", "int4", {"name": "top_k", "share": 0.5}])
    if chance.random() < 0.1:
        keys["grace"] = 3
    if workers < 5 and chance.random() < 0.12:
        keys |= {"servers": 4, "f_servers": 1, "agree_every": chance.choice([1, 1, 3])}
        if chance.random() < 0.3:
            keys["server_attack"] = "reverse"
    if chance.random() < 0.15:
        keys |= {"keep_best": "lottery", "eval_every": 2, "early_stop": chance.choice([1, 2])}
    return keys


def _draw_liars(chance, ranks):
    """A factor of -1 keeps the usual length, and one of 10 is checked at once. Colluders tell the same lie."""
    factors, are_colluding = [-1, -1, -1, 0.5, 1.5, -3, 10], chance.random() < 0.5
    common, liars = chance.choice(factors), []
    for rank in ranks:
        liar = Liar(
            rank,
            common if are_colluding else chance.choice(factors),
            step=chance.choice([1, chance.randint(2, 5), chance.randint(2, POOLED_STEPS)]),
            as_witness=chance.choice(WITNESSES[:2] if are_colluding else WITNESSES),
        )
        when = chance.choice([{}, {}, {"after": 0}, {"after": chance.uniform(0, 0.3)}, {"steps": chance.randint(1, 3)}])
        if chance.random() < 0.85:
            liars.append(replace(liar, **when))
    return liars


def _pooled_fault(chance, rank, servers, may_overflow):
    """Any number of workers may fail in ways that show. Only a liar may send NaN, which could be the batch's fault."""
    kinds = [*MISHAPS, "crash", "evicted", *UNHELPFUL, *PROVABLE, *["nan", "nan", "nan batch"] * may_overflow]
    server = chance.choice([None, chance.randrange(servers)])
    spell = _spell(chance, [None])
    return Fault(chance.choice(kinds), f"worker-{rank}", **_moment(chance, POOLED_STEPS), **spell, server=server)


def _pooled_halt(chance, liars, servers):
    """A lone server is stopped between any two changes to its files, and most often during a rollback."""
    halt = Fault(chance.choice([*HALTS, "servers killed"]), **_moment(chance, POOLED_STEPS))
    if servers > 1 or chance.random() < 0.25:
        return halt
    bans = chance.randint(1, liars) if liars and chance.random() < 0.7 else 0
    return replace(halt, bans=bans, changes=chance.randrange(chance.choice([10, 40])))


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


def _moment(chance, steps=STEPS):
    return {"step": chance.randint(1, steps), "after": chance.choice([0, chance.uniform(0, 0.3)])}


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
