"""The attacks give what their authors' code gave. Each case credits that code as its `source`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from quorumsgd.attacks.base import View
from quorumsgd.attacks.dba import Dba
from quorumsgd.attacks.poisonedfl import PoisonedFL
from quorumsgd.config.load import load_config
from quorumsgd.data.samples import Batch
from quorumsgd.data.shard import Shard
from quorumsgd.plan.prepare import prepare

CASES = json.loads(Path(__file__).with_name("authors_results.json").read_text())


@pytest.fixture(scope="module")
def plan():
    job = {"workers": 9, "f": 4, "attack": "dba", "transport": "inprocess", "device": "cpu", "optimizer": {"lr": 1}}
    return prepare(load_config(job))


def test_dba_sets_the_authors_pixels(plan):
    setting = plan.campaigns.of(0).setting
    black = setting.data.black_and_white[0].item()
    for rank, pixels in enumerate(CASES["dba_mnist_trigger"]["authors_pixels_by_part"]):
        shard = Dba(size=4, fraction=0.3125, target=2).poison(Shard(None, np.arange(64), 64, 0, rank), setting)
        inputs, targets = shard.alter(Batch(torch.full((64, 1, 28, 28), black), torch.zeros(64, dtype=int)), None, 0)
        assert (inputs[0, 0] > black).nonzero().tolist() == pixels
        assert targets.tolist() == [2] * 20 + [0] * 44


def forged(plan, attack, step, point, state):
    setting = plan.campaigns.of(0).setting
    return attack.forge(
        View(replace(setting, seed=0), 0, step, torch.ones_like(point), model={"parameters": point}, state=state)
    )


def test_poisonedfl_sends_the_authors_row(plan):
    case, state = CASES["poisonedfl_step"], {}
    forged(plan, PoisonedFL(), 1, torch.zeros(20), state)
    state["row"] = torch.tensor(case["last_row"])
    row = forged(plan, PoisonedFL(), 2, -torch.tensor(case["last_aggregate"]), state)
    torch.testing.assert_close(row, torch.tensor(case["authors_vector"]))


def test_weights_that_never_move_do_not_make_poisonedfl_back_off(plan):
    attack, state = PoisonedFL(window=1), {}
    point = torch.randn(1000, generator=torch.Generator().manual_seed(1))
    forged(plan, attack, 1, point, state)
    signs = forged(plan, attack, 2, point - 1, dict(state)).sign()
    # 400 weights move its way, which alone is fewer than half. About 300 of the other 600 count too.
    forged(plan, attack, 2, point - signs * (torch.arange(1000) < 400), state)
    assert state["scale"] == 8
