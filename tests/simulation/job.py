"""Plays a schedule: starts the real servers and workers, brings the faults about, and resumes as a user would."""

import json
import logging
import math
import random
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from quorumsgd.config import load
from quorumsgd.data.samples import Batch
from quorumsgd.errors import QuorumError
from quorumsgd.hardware.devices import torch_threads
from quorumsgd.launch import build_server
from quorumsgd.launch.build_server import ServerSetup, new_published_states
from quorumsgd.launch.build_worker import as_service, build_worker
from quorumsgd.messages import BUSY, ERROR, POLL, SHARD, Delayed, Message, error_reply
from quorumsgd.methods.base import Site
from quorumsgd.plan.same_job import check_same_job
from quorumsgd.ps import rollback, roster
from quorumsgd.ps.replicas.published_states import GO, STOP, VOTE
from quorumsgd.ps.verify import audit, ledger, spot_checks
from quorumsgd.record import checkpoint
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.checkpoint import sound_checkpoints
from quorumsgd.record.evictions import remove_eviction, write_eviction
from quorumsgd.record.folder import claim
from quorumsgd.record.layout import server_folder
from quorumsgd.streams import derive_seed
from quorumsgd.system.files import strict_json
from quorumsgd.system.threads import SameThread
from quorumsgd.transport.base import StopRequest
from tests.simulation.background import BackgroundThread, slow_audits
from tests.simulation.disk import Disk
from tests.simulation.estimates import noting_disagreements
from tests.simulation.liars import LyingWorker
from tests.simulation.network import Network, SimulatedTransport
from tests.simulation.plugins import WATCHERS, plan_of
from tests.simulation.rounds import Rounds
from tests.simulation.schedule import HALTS, LIES, MISHAPS, UNHELPFUL
from tests.simulation.scheduler import Process, Scheduler

log = logging.getLogger("quorumsgd")

CPU = torch.device("cpu")
RUNTIME_OPS = ("export", "restore")
# So that ten steps are enough for undo points to be thinned out, and for a rollback to stop short of the start.
SCALED_DOWN = [
    (rollback, {"EVERY": 2, "RECENT": 2, "WIDER": 2}),
    (ledger, {"LEAST_STEPS_UNDONE": 1}),
    (spot_checks, {"CLOSING_STEPS": 2}),
]


def _dump_yaml(value):
    """JSON is YAML too, and a third of the time would otherwise go into writing and reading the config."""
    return json.dumps(value)


def _compact_json(value, indent=None):
    """A tenth of the time would go into indenting the manifests."""
    return strict_json(value)


def _parse_yaml(text, source):
    return json.loads(text)


@dataclass
class Life:
    """One server process, from its start to its end."""

    rank: int
    process: Process
    stop: StopRequest
    ending: str | None = None  # "finished", "killed", or the message of its error
    spared_workers: bool = True  # by the signal that stopped it


class _Faulty:
    """A real worker, or a real server's published states, behind the faults in its answers."""

    def __init__(self, job, process, service, seconds):
        self._job, self._process, self._service, self._seconds = job, process, service, seconds
        self.presence = service.presence
        self._requests, self._computed, self._free_at = {}, set(), 0
        self._early_answers = {}

    def handle(self, server, request):
        """During a long step it says that it is busy, as `KeepInTouch` does with real threads."""
        scheduler, longest_silence = self._job.scheduler, self._job.config.deadline / 3
        if request.op == "export":
            return self._answer(server, request)
        if not request.values.get(POLL):
            self._requests[server] = request
            if self._has_long_step() and not self._passes_vote(server, request):
                return self._early_answers.pop(server)[1]
            self._begin_long_step(server, request)
        if self._free_at > scheduler.time + longest_silence:
            scheduler.sleep(longest_silence)
            return Message(BUSY, request.step)
        if self._free_at > scheduler.time:
            scheduler.sleep(self._free_at - scheduler.time)
        return self._answer(server, self._requests[server])

    def _has_long_step(self):
        return any((fault.kind, fault.target) == ("long step", self._process.name) for fault in self._job.begun)

    def _passes_vote(self, server, request):
        """A real worker holds the servers' vote before it computes, so a request that fails there takes no time."""
        worker = getattr(self._service, "worker", self._service)
        if getattr(worker, "vote", None) is None or request.op in (*RUNTIME_OPS, "forge"):
            return True
        self._early_answers[server] = request, self._service.handle(server, request)
        return self._early_answers[server][1].op != ERROR

    def _begin_long_step(self, server, request):
        """A worker answers a repeated request from memory, unless it has failed."""
        faults = {fault.kind: fault for fault in self._job.faults_in_answers(self._process.name, server, request)}
        is_training = request.op not in (*RUNTIME_OPS, "forge")
        task = request.op, request.step, request.values.get(SHARD)
        if is_training and "long step" in faults and task not in self._computed:
            self._free_at = max(self._free_at, self._job.scheduler.time) + faults["long step"].seconds
            if "error" not in faults:
                self._computed.add(task)

    def _answer(self, server, request):
        answered, answer = self._early_answers.pop(server, (None, None))
        if answered is not request:
            answer = self._service.handle(server, request)
        self._job.scheduler.sleep(self._seconds(request))
        for fault in self._job.faults_in_answers(self._process.name, server, request):
            if fault.kind == "long step":
                continue
            if fault.kind == "delay":
                return Delayed(answer, fault.seconds)
            if fault.kind == "crash when asked":
                self._job.begun.remove(fault)
                self._job.scheduler.after(0, partial(self._job.crash, self._process.name, fault.seconds))
                self._job.scheduler.sleep(math.inf)
            answer = _wrong(fault.kind, answer, request)
        return answer


def _wrong(kind, answer, request):
    if kind == "error":
        return error_reply(request, "it failed with an error")
    if kind == "wrong step":
        return replace(answer, step=max(0, answer.step + (2 if answer.step % 3 != 2 else -2)))
    if kind == "reversed" and answer.op == VOTE:
        return replace(answer, values={VOTE: GO if answer.values[VOTE] == STOP else STOP})
    change = {"reversed": lambda x: -3 * x, "nan": lambda x: x * math.nan, "wrong shape": lambda x: x.repeat(2)}[kind]
    tensors = {name: change(x) if x.is_floating_point() and x.ndim == 1 else x for name, x in answer.tensors.items()}
    return replace(answer, tensors=tensors)


class SimulatedJob:
    def __init__(self, schedule, out: Path):
        self.schedule, self.out, self._chance = schedule, out, random.Random(schedule.seed)
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, self._chance, self._on_request)
        self.begun, self._to_come = [], list(schedule.faults)
        self._furthest, self._halting, self.is_healed = 0, False, False
        self.disk, self.rounds, self.first_asked_at = Disk(self.scheduler), Rounds(self), {}
        self._down_until, self._due_to_start = {}, set()
        # What the invariants look at:
        self.lives, self.workers, self.warnings = [], {}, []
        self.rule_calls = {}  # (server, step, segment): the last f, with the bans that it was spent on, and ranks
        self.resumes = []  # for each start of a lone server: the step chosen, and who each checkpoint lacks
        self.signalled_at = []  # for each orderly stop of a lone server: its last step, and the newest checkpoint

    def play(self):
        with ExitStack() as stack:
            stack.enter_context(patch.object(log, "filters", [self._keep_warning]))
            stack.enter_context(torch_threads(1))
            stack.enter_context(patch.multiple(load, dump_yaml=_dump_yaml, parse_yaml=_parse_yaml))
            stack.enter_context(patch.object(audit, "SECRET", random.Random(self.schedule.seed)))
            recomputer = partial(build_server.Recomputer, secret=random.Random(self.schedule.seed))
            stack.enter_context(patch.object(build_server, "Recomputer", recomputer))
            self.disagreements = stack.enter_context(noting_disagreements())
            if self.schedule.is_pooled:
                self._watch_pool(stack)
            self.plan = plan_of(self.schedule.keys)
            self.config = self.plan.config
            WATCHERS.append(watcher := partial(self._watch, self._steps_by_seed()))
            stack.callback(WATCHERS.remove, watcher)
            stack.callback(self._kill, "server", "worker")
            self._start_all()
            self._run_to_the_end()
            if not self.schedule.is_tolerable and self.endings() != ["finished"] * self.config.servers:
                self._mend_everything()
                self._run_to_the_end()
        return self

    def _watch_pool(self, stack):
        for module, constants in SCALED_DOWN:
            stack.enter_context(patch.multiple(module, **constants))
        stack.enter_context(slow_audits(self.scheduler, self.schedule.audit_seconds))
        stack.enter_context(patch.object(checkpoint, "strict_json", _compact_json))
        stack.enter_context(self.disk.watching())
        stack.enter_context(self.rounds.watching())
        stack.enter_context(patch.object(roster, "write_bans", partial(self._write_bans, roster.write_bans)))

    def _write_bans(self, write, folder, bans):
        write(folder, bans)
        self._begin_faults(lambda fault: 0 < fault.bans <= len(bans))

    def endings(self):
        """Return how the last process of each server has ended."""
        last = {life.rank: life.ending for life in self.lives}
        return [last.get(rank) for rank in range(self.config.servers)]

    def banned_by(self, server):
        path = server_folder(self.out, server) / "bans.json"
        return {ban["worker"] for ban in json.loads(path.read_text())["bans"]} if path.exists() else set()

    def faults_in_answers(self, name, server, request):
        op = "training" if request.op not in RUNTIME_OPS and name.startswith("worker") else request.op
        return [
            fault
            for fault in self.begun
            if fault.target == name and fault.op in (None, op) and fault.server in (None, server)
            if self._furthest < fault.step + fault.steps
        ]

    def crash(self, name, seconds):
        if self.is_healed:
            return
        self._down_until[name] = self.scheduler.time + seconds
        self._kill(name)
        self._start_in(seconds, name)

    def _run_to_the_end(self):
        def is_over():
            running = [life for life in self.lives if not life.ending]
            is_stuck = all(life.process.frozen_until == math.inf for life in running)  # the launcher ends those
            return is_stuck and not self._halting and not any(name.startswith("server") for name in self._due_to_start)

        # A round waits for 100 times its patience if all the workers that it has asked say that they are computing.
        self.scheduler.run(is_over, seconds=3000 if self.schedule.is_pooled else 1000)

    def _mend_everything(self):
        self.is_healed, self.begun, self._to_come = True, [], []
        self._down_until.clear()
        self.network.cut_until.clear()
        self.rounds.forget_answers()
        self._kill("server", "worker")
        for rank in range(self.config.workers):
            self._in_each_folder(remove_eviction, rank)
        self._start_all()

    def _on_request(self, request):
        self._furthest = max(self._furthest, request.step)
        self.first_asked_at.setdefault(request.step, self.scheduler.time)
        self._begin_faults(lambda fault: not fault.bans and fault.step <= self._furthest and fault.kind != "nan batch")

    def _begin_faults(self, is_due):
        for fault in list(filter(is_due, self._to_come)):
            self._to_come.remove(fault)
            if fault.kind in (*UNHELPFUL, *LIES, "long step"):
                self.begun.append(fault)
            elif fault.changes is not None:
                self.disk.call_before_change(fault.changes, partial(self._bring_about, fault))
            else:
                self.scheduler.after(fault.after, partial(self._bring_about, fault))

    def _bring_about(self, fault):
        if self.is_healed:
            return
        if fault.kind in HALTS:
            self._halt(fault.kind)
            return
        if fault.kind == "evicted":
            rank = int(fault.target.partition("-")[2])
            self._in_each_folder(write_eviction, rank)
            self.scheduler.after(fault.seconds, partial(self._in_each_folder, remove_eviction, rank))
            return
        assert fault.kind in MISHAPS
        servers = [f"server-{rank}" for rank in range(self.config.servers) if fault.server in (None, rank)]
        others = servers if fault.target.startswith("worker") or fault.server is not None else self._names()
        if fault.kind == "crash":
            self.crash(fault.target, fault.seconds)
        elif fault.kind == "freeze" and fault.target in self.network.listening:
            self.network.listening[fault.target][0].frozen_until = self.scheduler.time + fault.seconds
        for other in sorted(set(others) - {fault.target}):
            if fault.kind == "partition":
                self.network.partition(fault.target, other, fault.seconds, keep_alive=2 * self.config.deadline)
            elif fault.kind == "dropped connection":
                self.network.swallow(fault.target, other)

    def _in_each_folder(self, change, rank):
        for server in range(self.config.servers):
            folder = server_folder(self.out, server)
            if folder.exists():
                change(folder, rank)

    def _halt(self, kind):
        if self._halting or "finished" in self.endings():
            return
        self._halting = True
        if kind in ("signal to all", "power cut"):
            self._kill("worker")
        for life in self.lives:
            life.stop.requested, life.spared_workers = True, kind == "signal"

        def resume():
            self._kill("server")
            if kind == "power cut" and self.schedule.is_pooled:
                self.disk.cut_power(self.out, self._chance)
            self._halting = False
            self._start_all()

        def await_servers(left):
            if left and not all(life.ending for life in self.lives):
                self.scheduler.after(0.5, partial(await_servers, left - 1))
            else:
                resume()

        await_servers(20 if kind.startswith("signal") else 0)

    def _names(self):
        return [f"{role}-{rank}" for role in ("server", "worker") for rank in range(getattr(self.config, f"{role}s"))]

    def _start_all(self):
        for name in self._names():
            self._start_in(max(self._chance.uniform(0, 0.6), self._down_until.get(name, 0) - self.scheduler.time), name)

    def _start_in(self, seconds, name):
        def start():
            self._due_to_start.discard(name)
            is_up = name in self.network.listening and self.network.listening[name][0].alive
            if not is_up and not self._halting and self._down_until.get(name, 0) <= self.scheduler.time + 1e-6:
                role, _, rank = name.partition("-")
                (self._start_server if role == "server" else self._start_worker)(Process(name), int(rank))

        if seconds < math.inf:
            self._due_to_start.add(name)
            self.scheduler.after(seconds, start)

    def _kill(self, *names):
        for name, (process, _) in list(self.network.listening.items()):
            if name in names or name.partition("-")[0] in names:
                self.network.crash(process)
        for life in self.lives:
            life.ending = life.ending or (None if life.process.alive else "killed")

    def _start_worker(self, process, rank):
        plan, shard = self.plan, self.plan.shard(rank)
        spoilt = {
            fault.step - 1
            for fault in self.schedule.faults
            if (fault.kind, fault.target) == ("nan batch", process.name)
        }

        def batch(number):
            inputs, targets = shard.load(number)
            return Batch(inputs * math.nan if number in spoilt and not self.is_healed else inputs, targets)

        def seconds(request):
            return 0.001 if request.op in RUNTIME_OPS else self._chance.uniform(0.08, 0.12)

        site = Site(plan.job, rank, plan.learner.copy(CPU), replace(shard, loaded_ahead=batch))
        self.workers[rank] = build_worker(plan, site, self.scheduler)
        liars = [LyingWorker(self, self.workers[rank], liar) for liar in self.schedule.liars if liar.rank == rank]
        plain = plan.plain and build_worker(plan.plain, replace(site, job=plan.plain.job), self.scheduler)
        service = as_service(plan, liars[0] if liars else self.workers[rank], plain)
        self.network.listening[process.name] = process, _Faulty(self, process, service, seconds)

    def _start_server(self, process, rank):
        self.lives.append(life := Life(rank, process, StopRequest()))
        self.network.listening[process.name] = process, None
        self.scheduler.spawn(process, partial(self._serve, life))

    def _serve(self, life):
        plan, config, process, rank = self.plan, self.config, life.process, life.rank

        def dial(role, count):
            names = {peer: f"{role}-{peer}" for peer in range(count) if f"{role}-{peer}" != process.name}
            return SimulatedTransport(self.network, process, rank, names)

        def thread(_):
            if self.schedule.is_pooled:
                return BackgroundThread(self.scheduler, self.schedule.background_seconds)
            return SameThread()

        try:
            with claim(self.out, config, [rank], True, partial(check_same_job, plan)) as starts:
                workers = dial("worker", config.workers)
                setup = ServerSetup(plan, rank, starts[rank], CPU, life.stop, Callback(), workers, background=thread)
                if config.servers > 1:
                    published = new_published_states(plan, starts[rank], self.scheduler)
                    self.network.listening[process.name] = process, _Faulty(self, process, published, lambda _: 0)
                    setup = replace(setup, servers=dial("server", config.servers), published=published)
                elif not self.schedule.is_pooled and not self.schedule.is_voted:
                    self._note_resume(starts[rank])
                setup.run()
            life.ending = "finished"
        except QuorumError as error:
            life.ending = str(error)
            if error.exit_status == 130 and config.servers == 1 and life.spared_workers:
                saved = [each.step for each in self._checkpoints()]
                self.signalled_at.append((int(str(error).split()[3].rstrip(".")), max(saved, default=0)))
        self.scheduler.after(0, partial(self.network.crash, process))
        if self.endings().count("finished") == config.f_servers + 1:
            self.scheduler.after(config.deadline, partial(self._dismiss_workers, len(self.lives)))

    def _dismiss_workers(self, lives):
        if not self.is_healed and len(self.lives) == lives:
            self._kill("worker")

    def _checkpoints(self):
        return sound_checkpoints(server_folder(self.out, 0) / "checkpoint")

    def _note_resume(self, start):
        lacking = {}
        for each in self._checkpoints():
            _, ranks = self.rule_calls.get((0, each.step, "rule"), (0, []))
            keeps_state = self.config.worker_momentum > 0 and not self.config.audit
            saved = {rank for rank in ranks if each.worker_state(rank)}
            lacking[each.step] = set(ranks) - saved if keeps_state else set()
        if start.checkpoints:
            self.resumes.append((start.checkpoints[0].step, lacking))

    def _steps_by_seed(self):
        steps, seed = range(1, self.config.steps + 1), self.config.seed
        return {derive_seed(seed, name, 0, step): (step, name) for step in steps for name in ("rule", "rule.ascent")}

    def _watch(self, steps_by_seed, seed, f, ranks):
        server = int(self.scheduler.current.process.name.partition("-")[2])
        self.rule_calls[server, *steps_by_seed[seed]] = f + len(self.banned_by(server)), ranks

    def _keep_warning(self, record):
        if task := self.scheduler.current:
            self.warnings.append(f"{self.scheduler.time:7.2f} {task.process.name}: {record.getMessage()}")


def finished_folders(job):
    return {rank: server_folder(job.out, rank) for rank, ending in enumerate(job.endings()) if ending == "finished"}
