"""`aggregate` and `Aggregator` on state_dicts and on lists of arrays."""

from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

from quorumsgd import Aggregator, aggregate
from quorumsgd.errors import InputError

SHAPES = {"first": (4, 3), "bias": (4,), "last": (2, 4), "scale": ()}


def random_models(seed, count=7):
    generator = torch.Generator().manual_seed(seed)
    return [{name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()} for _ in range(count)]


def flat(model):
    return torch.cat([model[name].flatten() for name in SHAPES])


def backwards(model):
    return dict(reversed(model.items()))


def test_a_state_dict_comes_back_ready_to_load_and_its_counter_sways_no_choice():
    models = [torch.nn.BatchNorm1d(1).state_dict() for _ in range(5)]
    for model, weight, count in zip(models, [0, 1, 3, 7, 100], [5, 2**62, 7, 6, 8], strict=True):
        model["weight"].fill_(weight)
        model["num_batches_tracked"].fill_(count)
    result, weights, _ = aggregate(models, "multi_krum", f=1, report=True)
    # Two neighbours each, so the scores are 1+9, 1+4, 4+9, 16+36 and 93²+97²: models 0 and 1 win.
    assert weights.tolist() == [0.5, 0.5, 0, 0, 0]
    assert (result["weight"].tolist(), result["num_batches_tracked"].item()) == ([0.5], 7)
    assert type(result) is OrderedDict and result._metadata == models[0]._metadata
    assert models[0]["weight"].tolist() == [0]
    torch.nn.BatchNorm1d(1).load_state_dict(result)
    safetensors.torch.save(result)  # it refuses entries that share memory


@pytest.mark.parametrize("container", [list, tuple])
def test_each_entry_keeps_its_kind_dtype_and_shape(container):
    def model(k):
        floats = [np.full((1, 2), k, np.float16), torch.full((2,), k, dtype=torch.bfloat16), np.array([1 + k * 2**-40])]
        others = [np.float32(k), np.array([2**64 - 1 - k], np.uint64), torch.tensor(k > 0), np.zeros((0, 3))]
        return container(floats + others)

    result = aggregate([model(0), model(1), model(2)], "average")
    assert type(result) is container
    for found, wanted in zip(result, model(1), strict=True):
        assert (type(found), found.dtype, found.shape) == (type(wanted), wanted.dtype, wanted.shape)
        assert found.tolist() == wanted.tolist()


def test_entries_on_a_gpu_stay_there(gpu):
    models = [{"w": torch.full((2,), k / 2, device=gpu), "n": torch.tensor(k, device=gpu)} for k in range(3)]
    result = aggregate(models, "median")
    assert {name: (each.device, each.tolist()) for name, each in result.items()} == {
        "w": (gpu, [0.5, 0.5]),
        "n": (gpu, 1),
    }


@pytest.mark.parametrize("number", [float, np.float32, torch.tensor])
def test_lists_of_scalars_are_still_flat_rows(number):
    result = aggregate([[number(1.0), number(2.0)], [number(3.0), number(6.0)]], "average")
    assert isinstance(result, torch.Tensor) and result.tolist() == [2, 4]


@pytest.mark.parametrize("rule", ["auto", "guarded", "lasa", "foolsgold", "centered_clipping", "nnm+median"])
def test_models_in_any_key_order_give_what_flat_rows_with_their_shapes_give(rule):
    of_models, of_rows = Aggregator(rule, f=2), Aggregator(rule, f=2)
    for seed in range(3):
        models = random_models(seed)
        wanted = of_rows([flat(model) for model in models], layers=SHAPES)
        mixed = [models[0], *map(backwards, models[1:])]
        assert torch.equal(flat(of_models(mixed)), wanted)
        if seed == 0:
            assert torch.equal(flat(aggregate(mixed, rule, f=2)), wanted)


def test_a_stored_state_follows_the_keys_and_refuses_another_model():
    rule, resumed = Aggregator("centered_clipping"), Aggregator("centered_clipping")
    rule(random_models(0))
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(rule.state_dict())))
    result = resumed([backwards(model) for model in random_models(1)])
    assert list(result) == list(reversed(SHAPES))
    assert torch.equal(flat(result), flat(rule(random_models(1))))
    with pytest.raises(InputError, match=r"'first' is \(3, 4\), and was \(4, 3\)"):
        resumed([model | {"first": model["first"].T} for model in random_models(2)])


def test_a_state_that_was_stored_for_flat_rows_serves_models():
    stored = {"format": torch.tensor(1), "owner": torch.tensor(list(b"rule centered_clipping"), dtype=torch.uint8)}
    stored |= {"steps": torch.tensor(1), "shape": torch.tensor([1, 1]), "rule.centre": torch.tensor([10.0])}
    rule = Aggregator("centered_clipping", tau=1)
    rule.load_state_dict(stored)
    assert rule([{"w": torch.tensor([20.0])}])["w"].tolist() == [11]  # from 10, by 1


def test_the_root_and_the_loss_take_models():
    models = [{"w": torch.tensor([w])} for w in (4.0, 6.0, -9.0)]
    # The third points away from the root, and the others are scaled to its length.
    assert aggregate(models, "fltrust", root={"w": np.array([2.0])})["w"].tolist() == [2]
    result = Aggregator("zeno", f=1)(models, loss_after=lambda model: -model["w"].item())
    assert result["w"].tolist() == [5]


ONE = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([ONE, {}], "model 1 lacks entry 'w'"),
        ([ONE, ONE | {"v": torch.ones(1)}], "model 1 has entry 'v', which model 0 lacks"),
        ([ONE, {"w": torch.ones(1, 2)}], r"'w' has shape .*\[1, 2\]\) in model 1"),
        ([ONE, {"w": torch.ones(2).double()}], "dtype torch.float64 in model 1, but torch.float32 in model 0"),
        ([ONE, [torch.ones(2)]], "model 1 is a list, but model 0 is a dict"),
        ([[np.ones(2)], [np.ones(2), np.ones(2)]], "model 1 has entry '1'"),
        ([ONE | {"extra": {}}], "entry 'extra' of model 0 is a dict"),
        ([{"w": torch.ones(2).to_sparse()}], "not a dense tensor"),
        ([{"w": torch.ones(2).long()}], "no floating-point value"),
        ([{1: torch.ones(2), "1": torch.ones(2)}], "reads like another"),
        (ONE, "a single dict"),
    ],
)
def test_a_mismatch_is_named(models, message):
    for combine in (aggregate, Aggregator()):
        with pytest.raises(InputError, match=message):
            combine(models)
