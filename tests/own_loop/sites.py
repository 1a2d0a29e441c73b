"""Small sites with their own loops, FedAvg written by hand, and a job of such sites in this process."""

import copy
from functools import partial

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import mse_loss

from quorumsgd.config.load import load_config
from quorumsgd.launch.build_server import ServerSetup
from quorumsgd.launch.build_worker import as_service
from quorumsgd.launch.joined_worker import joined_workers, terms_of
from quorumsgd.plan.own_loop import bare_learner
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.same_job import check_same_job
from quorumsgd.record.callbacks import Callback
from quorumsgd.record.folder import claim
from quorumsgd.record.summary import read_summary
from quorumsgd.transport.base import StopRequest
from quorumsgd.transport.inprocess import InProcessTransport
from quorumsgd.worker.own_loop import OwnLoop

JOB = {"method": "own_loop", "model": f"{__file__}:build", "workers": 3, "steps": 4, "device": "cpu"}


def build():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


class Site:
    """It keeps an optimizer with momentum, a schedule, and its place in its batches."""

    def __init__(self, rank):
        self.inputs = torch.randn(48, 3, generator=torch.Generator().manual_seed(rank)) + rank / 10
        self.targets = self.inputs @ torch.tensor([[1.0], [-1], [0.5]])
        self.net = build()
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.starts = (8 * (number % 4) for number in range(10**6))
        self.losses = []

    def train(self, model):
        for _ in range(2):
            start = next(self.starts)
            self.optimizer.zero_grad()
            loss = mse_loss(model(self.inputs[start : start + 8]), self.targets[start : start + 8])
            loss.backward()
            self.optimizer.step()
        self.scheduler.step()
        self.losses.append(loss.item())
        return loss

    def evaluate(self, model):
        return mse_loss(model(self.inputs[32:]), self.targets[32:])


def fedavg(sites, rounds, merge=lambda stacked: stacked.mean(0)):
    state = copy.deepcopy(build().state_dict())
    for _ in range(rounds):
        for site in sites:
            site.net.load_state_dict(state)
            site.train(site.net)
        state = {name: merge(torch.stack([site.net.state_dict()[name].double() for site in sites])) for name in state}
    return state


def assert_same(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(state[name].double(), tensor.double(), rtol=0, atol=1e-5, msg=name)


class _Direct:
    """Stands in for the calls between a site's two processes."""

    def __init__(self, loop):
        self.run = loop.run
        self.marks_of = lambda name, model, part: loop.marks(name, model) if part == "test" else None


def run_sites(sites, out, resume=False, **keys):
    """Return the summary and the final model. The sites claim 10, 20, 30 samples and so on."""
    plan, services = prepare(load_config(JOB | {"workers": len(sites), "transport": "inprocess"} | keys)), {}
    for rank, site in enumerate(sites):
        loop = OwnLoop(bare_learner(site.net, "net"), site.train, site.evaluate, terms_of(plan))
        services[rank] = as_service(plan, *joined_workers(plan, rank, 10 * (rank + 1), _Direct(loop)))
    with claim(out, plan.config, [0], resume, partial(check_same_job, plan)) as starts:
        transport = InProcessTransport(0, services)
        ServerSetup(plan, 0, starts[0], torch.device("cpu"), StopRequest(), Callback(), transport).run()
    return read_summary(out), load_file(out / "model.safetensors")
