"""`protect` on gloo ranks, against plain DDP and FSDP2, and against means by hand."""

import copy
import math
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from quorumsgd import QuorumError, protect
from tests.ddp.jobs import FAULTS, FAULTY, loss_of, network, trained, whole, wrapped
from tests.ddp.ranks import gloo_ranks

RANKS = {"ddp": 5, "fsdp": 5, "hsdp": 4}


@cache
def plain(on_all, kind):
    return on_all(trained, kind, False)[0]


@pytest.mark.parametrize("kind", RANKS)
def test_sound_ranks_train_the_plain_model(on_all, kind):
    _, weights, suspects = on_all(trained, kind, True)[0]
    assert weights.equal(plain(on_all, kind)[1]) and suspects == []


@pytest.mark.parametrize(
    ("kind", "fault"),
    [*(("ddp", each) for each in FAULTS), ("fsdp", "flips exponent bits"), ("fsdp", "reverses its gradient")],
)
def test_a_faulty_rank_is_named_and_costs_under_2_percent(on_all, kind, fault):
    results = on_all(trained, kind, True, fault)[: RANKS[kind]]
    for loss, weights, suspects in results:
        assert loss < 1.02 * plain(on_all, kind)[0] and suspects == [FAULTY] and weights.equal(results[0][1])


def test_hsdp_names_a_rank_of_any_replica_and_repairs_a_shard_from_the_others(tmp_path):
    with gloo_ranks(6, tmp_path) as on_six:
        clean = on_six(trained, "hsdp", False, None, 60)[0][0]
        for fault in ("reverses its gradient", "has a damaged weight"):
            results = on_six(trained, "hsdp", True, fault, 60)
            for loss, weights, suspects in results:
                assert loss < 1.02 * clean and FAULTY in suspects and weights.equal(results[-1][1])
                assert set(suspects) <= {0, 1}  # rank 1 computes with the shard of rank 0


def own_gradient(rank, step):
    model = network()
    return whole(torch.autograd.grad(loss_of(model, rank, step), list(model.parameters())))


def last_gradient(rank, kind, factors, steps=3, setting=None):
    """Each rank's loss is multiplied by its factor in the last step."""
    options = {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float16)} if setting == "float16" else {}
    model = wrapped(network(), kind, **options)
    if model is None:
        return None
    guard = protect(model)
    for layer in model.modules() if setting == "sum" else ():
        if hasattr(layer, "set_gradient_divide_factor"):
            layer.set_gradient_divide_factor(1)
            layer.set_force_sum_reduction_for_comms(True)
    for step in range(steps):
        model.zero_grad()
        (loss_of(model, rank, step) * (factors.get(rank, 1) if step == steps - 1 else 1)).backward()
    return whole(each.grad for each in model.parameters()), guard.weights, guard.suspects


@pytest.mark.parametrize(("factor", "steps"), [(math.nan, 1), (math.inf, 3), (1e30, 3), (-100, 1), (100, 3)])
@pytest.mark.parametrize("kind", RANKS)
def test_a_gross_gradient_is_left_out_in_its_own_step(on_all, kind, factor, steps):
    n = RANKS[kind]
    expected = torch.stack([own_gradient(rank, steps - 1) for rank in range(n) if rank != 1]).mean(0)
    for result, weights, suspects in on_all(last_gradient, kind, {1: factor}, steps)[:n]:
        torch.testing.assert_close(result, expected)
        assert weights.tolist() == [(rank != 1) / (n - 1) for rank in range(n)] and suspects == []


@pytest.mark.parametrize(("setting", "times"), [("sum", 5), ("float16", 1)])
def test_fsdp_keeps_its_own_operation(on_all, setting, times):
    expected = times * torch.stack([own_gradient(rank, 2) for rank in (0, 2, 3, 4)]).mean(0)
    result = on_all(last_gradient, "fsdp", {1: math.nan}, 3, setting)[0][0]
    torch.testing.assert_close(result, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("factors", [dict.fromkeys(range(5), 1000), {1: 1000, 3: 1000}, {1: 30}])
def test_a_spike_at_more_than_f_ranks_or_a_mild_one_is_trained_on(on_all, factors):
    expected = torch.stack([factors.get(rank, 1) * own_gradient(rank, 2) for rank in range(5)]).mean(0)
    torch.testing.assert_close(on_all(last_gradient, "ddp", factors)[0][0], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_more_than_f_overflows_reach_a_grad_scaler(on_all, kind):
    assert not on_all(last_gradient, kind, {1: math.inf, 2: math.inf})[0][0].isfinite().any()


def with_a_scaler(rank, is_protected, bad_steps):
    model, scaler = wrapped(network(), "ddp"), torch.amp.GradScaler("cpu")
    guard, optimizer = protect(model) if is_protected else None, torch.optim.SGD(model.parameters(), 0.1)
    for step in range(20):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank, step) * (math.inf if rank == 1 and step in bad_steps else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return whole(model.parameters()).detach(), scaler.get_scale(), guard and guard.suspects


def test_one_ranks_overflows_lower_the_scale_as_in_plain_ddp_until_they_are_too_many(on_all):
    ours, theirs = (on_all(with_a_scaler, each, [0, 1, 2, 9])[0] for each in (True, False))
    assert ours[0].equal(theirs[0]) and ours[1:] == (2**12, [])
    weights, scale, suspects = on_all(with_a_scaler, True, range(20))[0]
    assert (scale, suspects) == (2**8, [1]) and not weights.equal(whole(network().parameters()))


class Experts(nn.Module):
    """Each rank has tokens of its own, and now and then an expert of its own."""

    def __init__(self, is_sparse):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(100, 12, sparse=is_sparse), nn.Linear(40, 4)
        self.experts = nn.ModuleList(nn.Linear(12, 40) for _ in range(6))

    def forward(self, inputs):
        rank = dist.get_rank()
        tokens = 20 * rank + (inputs[:, 5].abs() * 8).long().clamp(max=19)
        return self.head(self.experts[rank if inputs[0, 0] > 1 else 5](inputs + self.tokens(tokens)).tanh())


def trained_experts(rank, is_protected, is_sparse):
    model = wrapped(Experts(is_sparse), "ddp", find_unused_parameters=True)
    guard, optimizer = protect(model) if is_protected else None, torch.optim.SGD(model.parameters(), 0.5)
    for step in range(40):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    return whole(model.parameters()).detach(), guard and guard.suspects


@pytest.mark.parametrize("is_sparse", [False, True])
def test_experts_and_rows_that_one_rank_uses_train_as_in_plain_ddp(on_all, is_sparse):
    (ours, suspects), (theirs, _) = (on_all(trained_experts, each, is_sparse)[0] for each in (True, False))
    torch.testing.assert_close(ours, theirs)
    assert suspects == []


def with_uneven_batches(rank, is_protected, by_initial_size):
    model = wrapped(network(), "ddp")
    guard, optimizer = protect(model) if is_protected else None, torch.optim.SGD(model.parameters(), 0.1)
    with model.join(divide_by_initial_world_size=by_initial_size):
        for step in range([2, 12, 1, 3, 12][rank]):
            optimizer.zero_grad()
            loss_of(model, rank, step).backward()
            optimizer.step()
    return whole(model.parameters()).detach(), guard and guard.suspects


@pytest.mark.parametrize("by_initial_size", [True, False])
def test_ranks_that_run_out_of_batches_count_as_in_plain_ddp(on_all, by_initial_size):
    (ours, suspects), (theirs, _) = (on_all(with_uneven_batches, each, by_initial_size)[0] for each in (True, False))
    torch.testing.assert_close(ours, theirs)
    assert suspects == []


def accumulated(rank, is_protected, options):
    model = wrapped(network(), "ddp", **options)
    if is_protected:
        protect(model)
    for step in range(0, 6, 2):
        model.zero_grad()
        loss_of(model, rank, step).backward()
        with model.no_sync():
            loss_of(model, rank, step).backward()
        loss_of(model, rank, step + 1).backward()
    return whole(each.grad for each in model.parameters())


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}], ids=str)
def test_accumulation_and_ddps_options(on_all, options):
    torch.testing.assert_close(*(on_all(accumulated, each, options)[0] for each in (True, False)))


def after_a_weight_of_nan(rank, rule, is_zero):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)))
    guard, options = protect(model, rule=rule), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    optimizer = torch.optim.SGD(model.parameters(), **options)
    if is_zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
    for step in range(8):
        optimizer.zero_grad()
        loss = loss_of(model, rank, step)
        loss.backward()
        if (rank, step, is_zero) == (FAULTY, 3, False):  # the weight decay carries it into the momentum
            model.module[0].weight.data[0, 0] = math.nan
        optimizer.step()
        if (rank, step, is_zero) == (FAULTY, 3, True):
            model.module[0].weight.data[0, 0] = math.nan
    return whole(model.parameters()).detach(), model.module[1].running_var, guard.suspects, guard.repair()


@pytest.mark.parametrize(("rule", "is_zero"), [("auto", False), ("median", False), ("auto", True)])
def test_a_weight_of_nan_is_repaired_at_once_with_its_momentum_and_spoils_no_buffer(on_all, rule, is_zero):
    results = on_all(after_a_weight_of_nan, rule, is_zero)
    for weights, variance, suspects, repaired_later in results:
        assert weights.equal(results[-1][0]) and variance.isfinite().all()
        assert (suspects, repaired_later) == ([FAULTY], [])


def repaired_on_request(rank, damaged):
    model = DistributedDataParallel(network().to(torch.bfloat16))
    guard, bias = protect(model), model.module[2].bias
    if rank in damaged:
        bias.data.view(torch.int16)[rank] ^= 1
    return guard.repair(), bias.detach().equal(network().to(torch.bfloat16)[2].bias)


def test_one_bit_is_repaired_only_from_a_majority(on_all):
    assert on_all(repaired_on_request, [0, 3]) == (([0, 3], True),) * 5
    assert on_all(repaired_on_request, [0, 1, 3]) == tuple(([], rank in (2, 4)) for rank in range(5))


def resumed_and_not(rank):
    models = [wrapped(network(), "ddp") for _ in range(3)]
    first, second, _ = map(protect, models)
    for step in range(6):
        (loss_of(models[0], rank, step) * (math.nan if rank == 2 else 1)).backward()
    second.load_state_dict(load(save(copy.deepcopy(first).state_dict())))
    for model in models:
        model.zero_grad()
        loss_of(model, rank, 6).backward()
    return [whole(each.grad for each in model.parameters()) for model in models], second.suspects


def test_a_saved_state_keeps_a_suspect_out(on_all):
    (going_on, resumed, fresh), suspects = on_all(resumed_and_not)[0]
    torch.testing.assert_close(going_on, resumed)
    torch.testing.assert_close(resumed, torch.stack([own_gradient(rank, 6) for rank in (0, 1, 3, 4)]).mean(0))
    assert suspects == [2] and not fresh.allclose(resumed)


def refusals(rank):
    twice = [wrapped(network(), kind) for kind in ("ddp", "fsdp")]
    for model in twice:
        protect(model)
    one_shard = DeviceMesh("cpu", torch.arange(5).view(5, 1), mesh_dim_names=("replicas", "shards"))
    two_meshes = wrapped(network(), "fsdp").append(fully_shard(nn.Linear(4, 4), mesh=one_shard))
    calls = {
        "or apply fully_shard": lambda: protect(network()),
        "hook already": lambda: protect(twice[0]),
        "protected already": lambda: protect(twice[1]),
        "at least 7 ranks": lambda: protect(wrapped(network(), "fsdp"), f=3),
        "FSDP never holds": lambda: protect(wrapped(network(), "fsdp"), rule="median"),
        "with one shard": lambda: protect(fully_shard(network(), mesh=one_shard)),
        "several meshes": lambda: protect(two_meshes),
        "rank 4 has called protect": lambda: protect(wrapped(network(), "fsdp"), f=1 + (rank == 4)),
    }
    return {reason: str(pytest.raises(QuorumError, call).value) for reason, call in calls.items()}


def test_what_cannot_work_is_refused_on_every_rank(on_all):
    for messages in on_all(refusals):
        assert [message for reason, message in messages.items() if reason not in message] == []


def as_in_the_manual(rank, number):
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/how-to/ddp.md").read_text(), re.DOTALL
    )
    names = {"model": network()}
    names["model"].layers = [names["model"][0]]
    exec(blocks[0].partition("\n")[0] + "\n" + blocks[number], names)
    (loss_of(names["model"], rank, 0) * (math.nan if rank == 4 else 1)).backward()
    return whole(each.grad for each in names["model"].parameters())


@pytest.mark.parametrize("number", [0, 1])
def test_the_manuals_lines_run(on_all, number):
    expected = torch.stack([own_gradient(rank, 0) for rank in range(4)]).mean(0)
    torch.testing.assert_close(on_all(as_in_the_manual, number)[0], expected)
