"""The worker of a site that has called `quorumsgd.join`: an ordinary one, whose executor is the user's process."""

import logging
import os
import socket
import sys
import threading
from dataclasses import replace

import numpy as np
import torch

from quorumsgd.compute.ballots import GUARDED
from quorumsgd.config.cluster import Peer
from quorumsgd.config.schema import Config
from quorumsgd.data.shard import Shard
from quorumsgd.errors import InputError, RunError
from quorumsgd.launch.build_worker import build_worker, examiner_of
from quorumsgd.launch.cluster import credentials_for_job, workers_endpoint
from quorumsgd.launch.environment import hide_unused_gpus
from quorumsgd.launch.fresh_interpreter import inherited, unpack
from quorumsgd.launch.loop_calls import LogToCaller, LoopCaller
from quorumsgd.launch.process import answer_servers
from quorumsgd.messages import SCORE
from quorumsgd.methods.base import Site
from quorumsgd.plan.own_loop import Layout, check_layout, layout_of
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.registry import METHODS
from quorumsgd.system.clock import Clock
from quorumsgd.transport.gateways.channel import Channel
from quorumsgd.worker.final_model import Delivered
from quorumsgd.worker.own_loop import Terms
from quorumsgd.worker.worker import Worker

log = logging.getLogger("quorumsgd")


def main() -> None:
    loop = LoopCaller(Channel(socket.socket(fileno=inherited())))
    log.addHandler(LogToCaller(loop.channel))
    log.setLevel(logging.INFO)
    hide_unused_gpus("cpu")
    sys.path.append(os.getcwd())  # for `module:attribute`, as the command line does
    try:
        config, (rank, layout, samples) = unpack()
        _serve(_plan_of(config), rank, layout, samples, loop)
    except Exception as error:
        loop.fail(error)
    threading.Event().wait()  # the user's process may be in a round yet, and ends this one once it has heard


def joined_workers(plan: Plan, rank: int, samples: int | None, loop: LoopCaller) -> list[Worker]:
    """Return one for each of the plan's models."""
    shard = Shard(plan.data.test, np.arange(0), plan.config.batch, plan.config.seed, rank)
    workers = []
    for each in plan.for_each_model:
        worker = build_worker(each, Site(each.job, rank, plan.learner, shard), Clock())
        errands = dict(worker.errands)
        errands[SCORE] = examiner_of(each, rank, loop.marks_of)
        workers.append(replace(worker, executor=loop, errands=errands, samples=samples))
    return workers


def terms_of(plan: Plan) -> Terms:
    return Terms(plan.config.steps, plan.config.votes, plan.goal and plan.goal.score)


def _plan_of(config: Config) -> Plan:
    method = METHODS.find(config.method.name, "method", config._folders)
    if not getattr(method.factory, "is_joined", False):
        raise InputError(
            f"the job's method is {method.name}, whose workers run quorumsgd's own loop.\n"
            "Set method to own_loop, for the server too, or start `quorumsgd worker`."
        )
    return prepare(config.model_copy(update={"device": "cpu"}))


def _serve(plan: Plan, rank: int, layout: Layout, samples: int | None, loop: LoopCaller) -> None:
    torch.set_num_threads(plan.config.threads)
    check_layout(layout, layout_of(plan.learner), plan.config.model.name)
    credentials = credentials_for_job(plan, Peer("worker", rank))
    loop.begin(terms_of(plan))
    endpoint, delivered = workers_endpoint(plan.config, credentials), list[Delivered]()
    lack = answer_servers(plan, endpoint, joined_workers(plan, rank, samples, loop), keep=delivered.append)
    if lack is not None:
        raise RunError(
            f"the run has ended, and worker {rank} does not have the final model: {lack}\n"
            "Ask the server's operator how it ended."
        )
    plan.learner.model.load_state_dict(delivered[-1].state)
    loop.finish(delivered[-1].chosen or GUARDED, plan.learner.snapshot())
