"""Runs under `compress`: against EF21 written out by hand, under attack, and with codes that lie."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.link.ef21 import Ef21Service
from quorumsgd.plan.prepare import prepare
from tests.commands import events, metrics
from tests.methods.jobs import JOBS as METHODS
from tests.runs.jobs import undisturbed
from tests.runs.training import JOB, trained, with_batch_norm

TOP_K = {"name": "top_k", "share": 0.1}
ATTACKED = JOB | {"f": 1, "attack": "sign_flip"}


def test_a_run_is_ef21_in_both_directions(tmp_path):
    def moved_towards(vector, estimate):
        difference = vector - estimate
        sizes, order = difference.abs().sort(descending=True)
        largest = order[: (count := math.ceil(len(vector) / 10))]
        assert sizes[count] < 0.9999 * sizes[count - 1] or not sizes[count], "a tie could go either way"
        return estimate.index_add(0, largest, difference[largest].bfloat16().float())

    keys = {
        "compress": TOP_K,
        "rule": "average",
        "worker_momentum": 0,
        "steps": 5,
        "workers": 2,
        "model": {"hidden": 4},
    }
    plan = prepare(load_config(JOB | keys))
    model = copy.deepcopy(plan.learner.model)
    servers = workers = parameters_to_vector(model.parameters()).detach()
    rows = [torch.zeros_like(servers)] * 2
    for step in range(5):
        workers = moved_towards(servers, workers)
        vector_to_parameters(workers, model.parameters())
        for rank in range(2):
            inputs, labels = plan.shard(rank).batch(step)
            gradient = torch.autograd.grad(nn.functional.cross_entropy(model(inputs), labels), model.parameters())
            rows[rank] = moved_towards(parameters_to_vector(gradient), rows[rank])
        servers = servers - 0.1 * (rows[0] + rows[1]) / 2
    vector_to_parameters(servers, model.parameters())
    torch.testing.assert_close(trained(tmp_path, **keys)[1], dict(model.state_dict()), rtol=0, atol=1e-4)


def test_the_metrics_count_the_bytes_that_travel(tmp_path):
    run(JOB | {"compress": "int4", "model": {"hidden": 10}, "steps": 3}, tmp_path)
    whole, code = 5 * 4 * 760, 5 * 12 * 34  # 64 x 10 + 10 + 10 x 10 + 10 parameters fill 12 blocks
    traffic = [(record["bytes_sent"], record["bytes_received"]) for record in metrics(tmp_path)]
    assert traffic == [(whole, code), (code, code), (code, code)]


@pytest.mark.parametrize("codec", ["int8", "int4", "sign", TOP_K], ids=str)
def test_each_codec_learns_under_the_attack_that_is_made_against_it(codec):
    job = JOB | {"workers": 7, "f": 2, "attack": "spread", "steps": 120, "rule": "median"}
    assert run(job | {"compress": codec})["accuracy"] > run(job)["accuracy"] - 0.03 > 0.8


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"md_gan", "dp_fedavg"}))
def test_each_method_resumes_to_the_same_model(tmp_path, name):
    job = METHODS[name] | {"compress": "int4", "transport": "inprocess", "attack": "ipm", "steps": 4}
    run(job | {"steps": 2}, tmp_path)
    resumed = run(job, tmp_path, resume=True)
    assert resumed["model_sha256"] == undisturbed(job) != undisturbed(job, compress="none")
    assert not any(worker["rejected"] for worker in resumed["workers"])


def test_four_servers_with_a_liar_give_one_servers_model():
    job = ATTACKED | {"compress": "int4", "model": with_batch_norm, "steps": 6}
    assert undisturbed(job, servers=4, f_servers=1, server_attack="reverse") == undisturbed(job)


def test_the_batched_simulator_trains_alike(tmp_path):
    keys = ATTACKED | {"compress": "int8"}
    torch.testing.assert_close(
        trained(tmp_path, **keys, batched=True)[1], trained(tmp_path, **keys)[1], atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("codec", "attack"), [("int4", "spread"), (TOP_K, "reverse")], ids=str)
def test_it_trains_on_a_gpu(gpu, codec, attack):
    result = run(ATTACKED | {"compress": codec, "attack": attack, "device": "cuda", "steps": 3, "rule": "median"})
    assert [(worker["replies"], worker["rejected"]) for worker in result["workers"]] == [(3, 0)] * 5


@pytest.mark.parametrize(
    ("codec", "part", "falsify", "detail"),
    [
        ("int4", "row.scales", lambda scales: scales * math.nan, "finite"),
        ("int4", "row.scales", lambda scales: torch.full_like(scales, 3e38), "finite"),
        ("sign", "row.levels", lambda levels: levels[1:], "wrong shape"),
        (TOP_K, "row.indices", lambda indices: indices + 10**6, "indices do not ascend"),
    ],
)
def test_a_false_code_is_rejected_and_leaves_both_estimates_as_they_were(tmp_path, codec, part, falsify, detail):
    def run_with(change, out):
        def handle(self, server, request):
            reply = honestly(self, server, request)
            return change(reply) if (self.worker.rank, request.step, request.op) == (2, 3, "grad") else reply

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Ef21Service, "handle", handle)
            return run(JOB | {"compress": codec, "f": 1, "rule": "median", "steps": 6}, out)

    honestly = Ef21Service.handle
    lied = run_with(
        lambda reply: replace(reply, tensors=reply.tensors | {part: falsify(reply.tensors[part])}), tmp_path
    )
    (rejected,) = events(tmp_path, "rejected")
    assert (rejected["worker"], rejected["step"]) == (2, 3) and detail in rejected["detail"]
    assert [record["replies"] for record in metrics(tmp_path)] == [5, 5, 4, 5, 5, 5]
    assert lied["model_sha256"] == run_with(lambda reply: replace(reply, tensors={}), None)["model_sha256"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"wire": "bfloat16"}, "a codec rounds already, but wire is bfloat16"),
        (METHODS["md_gan"], "compress int4 needs .*, but method is md_gan"),
        ({"compress": "int3"}, "no codec named 'int3'"),
        ({"compress": {"name": "top_k", "share": 10}}, "compress.share cannot be 10"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(keys, message):
    with pytest.raises(QuorumError, match=message):
        prepare(load_config({"compress": "int4"} | keys))
