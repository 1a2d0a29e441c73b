"""Each cell of docs/reference/combining.md, read from the page, against the checks that `quorumsgd check` makes."""

import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import IterableDataset, TensorDataset

from quorumsgd.config.load import load_config
from quorumsgd.deploy.job import deployed
from quorumsgd.errors import Infeasible, InputError
from quorumsgd.launch.local import prepare_local
from quorumsgd.link.codecs.int8 import Int8
from quorumsgd.methods.base import Method
from quorumsgd.methods.sgd import Sgd
from quorumsgd.plan.prepare import prepare
from quorumsgd.traits import Trait

PAGE = (Path(__file__).parents[1] / "docs/reference/combining.md").read_text()
IMAGES = TensorDataset(torch.rand(160, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(160) % 2)


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(IMAGES)


def central():
    return IMAGES, IMAGES


def private(rank):
    return IMAGES, IMAGES


def streamed():
    return Streamed(), IMAGES


JOB = {"workers": 8, "batch": 2, "transport": "inprocess", "device": "cpu", "data": central, "model": {"hidden": 4}}
GAN = {"model": {"name": "mlp_gan", "hidden": 4, "latent": 2}}
DATA = {"private data": private, "streamed data": streamed}


def table_under(heading):
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    return rows[0], rows[2:]


(_, *METHODS), BY_METHOD = table_under("With each method")
EXCLUDED = {label: others.split("; ") for label, others in table_under("With each other")[1]}
LABELS = [label for label, *_ in BY_METHOD]


def keys_of(label):
    """A label that lists several plug-ins stands for its first."""
    if label in DATA:
        return {"data": DATA[label]}
    return yaml.safe_load(label.split("`")[1])


def keys_of_method(label):
    name, *options = re.findall("`(.*?)`", label)
    method = {"name": name, **(yaml.safe_load("\n".join(options)) or {})}
    return {"method": method} | (GAN if name.endswith("gan") else {})


def refusal(one, other, cache):
    """Return the error of `check`, or None. The job has what the page lists under its other checks."""
    keys = JOB | one | other
    if keys.get("rule") == "zeno" and keys["data"] is central:
        keys["validation"] = 0.1
    if "shards" in keys:  # each needs a process, and some parameters
        keys = {**keys, "transport": "grpc", "model": {**keys["model"], "hidden": 20}}
    if "attack" in keys:
        keys["attackers"] = 1
    check = prepare if keys.get("compile") else prepare_local  # the latter would also compile the model
    try:
        check(load_config(keys), cache)
    except InputError as error:
        return str(error)
    return None


def assert_agrees(one, other, combines, cache):
    error = refusal(one, other, cache)
    if combines:
        assert error is None, (one, other)
        return
    assert error is not None, (one, other)
    named = re.fullmatch(r"(\w+) .*needs .*, but (\w+) is .*\.\n.*, or .*", error)
    assert named and set(named.groups()) == {next(iter(one)), next(iter(other))}, error


def test_the_page_has_both_tables():
    assert len(METHODS) >= 13 and len(LABELS) >= 24
    assert {"private data", "`audit: 1`"} <= EXCLUDED.keys() <= set(LABELS)


@pytest.mark.parametrize("row", BY_METHOD, ids=LABELS)
def test_check_agrees_with_each_cell_of_the_methods_table(row):
    (label, *cells), cache = row, {}
    for method, cell in zip(METHODS, cells, strict=True):
        assert_agrees(keys_of_method(method), keys_of(label), {"yes": True, "**no**": False}[cell], cache)


def test_check_refuses_just_the_listed_pairs():
    cache = {}
    for one, other in combinations(LABELS, 2):
        is_listed = other in EXCLUDED.get(one, ())
        assert is_listed == (one in EXCLUDED.get(other, ()))
        if keys_of(one).keys() != keys_of(other).keys():
            assert_agrees(keys_of(one), keys_of(other), not is_listed, cache)


def test_the_refusal_on_the_page_is_the_real_one():
    assert f"error: {refusal({'method': 'cd_grab'}, {'servers': 3}, {})}\n```" in PAGE


@pytest.mark.parametrize("label", METHODS)
def test_a_method_offers_a_whole_model_only_if_it_sends_one(label):
    plan = prepare(load_config(JOB | keys_of_method(label)))
    forms = [form for form in plan.spec.forms.values() if form.segments]
    sends_one = all(plan.learner.size in form.segments.values() for form in forms)
    assert plan.method.traits.offers(Trait.WHOLE_MODEL) == sends_one


@pytest.mark.parametrize(
    ("keys", "is_skipped"),
    [
        ({"method": "dp_fedavg", "rule": "median"}, True),
        ({"method": {"name": "local_sgd", "fraction": 0.5}, "rule": "fldetector"}, True),
        ({"method": {"name": "diloco", "cut_short": True}, "audit": 1}, False),
    ],
)
def test_only_some_conflicts_are_of_the_kind_that_a_grid_skips(keys, is_skipped):
    with pytest.raises(InputError, match="needs .*, but") as refused:
        prepare(load_config(JOB | keys))
    assert isinstance(refused.value, Infeasible) == is_skipped


@dataclass(frozen=True, kw_only=True)
class Undeclared(Method):
    round, handle = Sgd.round, Sgd.handle


@dataclass(frozen=True, kw_only=True)
class LoneCodec(Int8):
    traits = Int8().traits.changed(needs={Trait.ONE_SERVER: "it says so"})


@pytest.mark.parametrize("key", ["audit", "batched"])
def test_a_method_that_declares_nothing_is_neither_audited_nor_batched(key):
    assert refusal({"method": Undeclared}, {}, {}) is None
    assert_agrees({"method": Undeclared}, {key: True}, False, {})


def test_a_codec_is_held_to_the_traits_that_it_declares():
    assert "needs a single server, since it says so" in refusal({"compress": LoneCodec}, {"servers": 3}, {})


def test_the_settings_can_be_checked_without_torch():
    code = "import sys, quorumsgd.plan.requirements; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_batched_job_is_not_deployed():
    with pytest.raises(InputError, match="batched needs all workers in one process, but transport is rpc"):
        deployed(load_config({"batched": True, "transport": "inprocess"}), None)
