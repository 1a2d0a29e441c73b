"""The arithmetic of a round in pieces, against that on whole rows."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from quorumsgd.aggregators.base import Context, slices_of
from quorumsgd.aggregators.chain import Chain
from quorumsgd.aggregators.rows import Rows
from quorumsgd.cli.listing import describe
from quorumsgd.compute.learner import flat
from quorumsgd.compute.optimizer import _ELEMENTWISE, FlatOptimizer, Schedule, resolve_optimizer
from quorumsgd.config.plugin import Plugin
from quorumsgd.link.codecs.int4 import Int4
from quorumsgd.link.codecs.sign import Sign
from quorumsgd.link.columns import BLOCK, pieces_of, stripes_of, width_of
from quorumsgd.link.piecework import ModelPieces
from quorumsgd.ps.matrices import new_matrix
from quorumsgd.ps.shards.carriers import Piece
from quorumsgd.ps.shards.excerpts import excerpt, gap_to_excerpts
from quorumsgd.ps.shards.sinks import WINDOW, RunningMean
from quorumsgd.ps.shards.sums import Abandoned, Adder, Stripes
from quorumsgd.ps.shards.traces import Projection, Trace, gap_to_traces
from quorumsgd.registry import RULES
from quorumsgd.task import Form, Spec


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(1, 100), st.integers(0, 10**7), st.integers(1, 1000), st.booleans())
def test_stripes_and_pieces_cover_each_column_once_and_split_no_block(shards, spare, workers, is_audited):
    length = shards * BLOCK + spare
    stripes = stripes_of(length, shards, workers, is_audited)
    pieces = [
        slice(stripe.start + piece.start, stripe.start + piece.stop)
        for stripe in stripes
        for piece in pieces_of(width_of(stripe), workers, 4)
    ]
    assert len(stripes) == shards and all(map(width_of, stripes))
    assert [piece.start for piece in pieces] + [length] == [0] + [piece.stop for piece in pieces]
    assert all(piece.start % BLOCK == 0 < width_of(piece) for piece in pieces)


def test_the_auditing_shard_has_fewer_columns_so_that_all_links_carry_the_same():
    # Of 8 workers it takes in 8 * 0.2 + 0.8 = 2.4 models, and each of the other 3 sends 9 * 0.8 / 3 = 2.4.
    assert [width_of(each) // BLOCK for each in stripes_of(150 * BLOCK, 4, 8, True)] == [30, 40, 40, 40]


@pytest.mark.parametrize("seed", range(3))
def test_the_running_mean_has_the_bits_of_the_whole_mean_in_any_order_of_arrival(seed):
    rng, shards, rows = np.random.default_rng(seed), [0, 2, 3, 7, 8], noise(5, 70_001, seed=seed)
    shares, pieces = rng.dirichlet(np.ones(5)), pieces_of(70_001, 5, 4)
    window = new_matrix(WINDOW * 5, width_of(pieces[0]), torch.float32, torch.device("cpu"))
    mean = RunningMean(pieces, shards, shares, window, None, lambda piece, vector: None)
    sent = [0] * 5
    while ready := [place for place, count in enumerate(sent) if count < len(pieces) and mean.has_room(count)]:
        place = rng.choice(ready)
        mean.add(shards[place], sent[place], rows[place, pieces[sent[place]]])
        sent[place] += 1
    assert len(pieces) > 2 * WINDOW and sent == [len(pieces)] * 5
    assert mean.mean.equal(Rows.of(rows).weighted_sum(shares))
    expected = torch.from_numpy(shares) @ rows.double()
    torch.testing.assert_close(mean.mean, expected.float())
    by_hand = [(rows - expected).square().sum(dim=1), rows.double() @ expected]
    np.testing.assert_allclose(mean.distances_and_dots, np.array([each.numpy() for each in by_hand]), rtol=1e-5)


@pytest.mark.parametrize("name", _ELEMENTWISE)
def test_a_preview_of_some_columns_has_the_bits_of_the_step_and_changes_nothing(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(37, 29), nn.LayerNorm(29), nn.Linear(29, 1))
    options = {} if name == "Rprop" else {"weight_decay": 0.1, "no_decay": ["bias"]}
    build = resolve_optimizer(Plugin(name.lower(), options | ({"momentum": 0.9} if name == "SGD" else {})))[1]
    optimizer = FlatOptimizer(model, build, Schedule(lambda done: 0.9**done))
    for step in (1, 2, 3):
        gradient, before = noise(1190, seed=step), copy.deepcopy(optimizer.state_dict())
        cuts = [slice(0, 256), slice(256, 1100), slice(1100, 1190)]
        previewed = torch.cat([optimizer.preview_columns(gradient[columns], columns, step) for columns in cuts])
        torch.testing.assert_close(optimizer.state_dict(), before, rtol=0, atol=0)
        optimizer.apply(gradient, step)
        assert previewed.equal(flat(list(model.parameters()), torch.float32))


def traced_gap(claimed, honest, stripes):
    projections, traces = [Projection(5, owner, stripe) for owner, stripe in enumerate(stripes)], []
    for projection in projections:
        trace, own = Trace(projection), claimed[projection.columns]
        for piece in pieces_of(len(own), 4, 4):
            trace.add(own[piece])
        traces.append(trace.tensors())
    return gap_to_traces(traces, projections, honest)


def test_a_trace_shows_a_change_of_one_bit_and_the_length_of_any_gap():
    honest, stripes = noise(100_003), stripes_of(100_003, 3, 4, True)
    assert not traced_gap(honest, honest, stripes).any()
    one_bit = honest.clone()
    one_bit[-1] = one_bit[-1].nextafter(torch.tensor(torch.inf))
    assert 0 < traced_gap(one_bit, honest, stripes).norm() < 1e-3
    spike = torch.zeros(100_003).index_fill(0, torch.tensor(50_000), 3.0)
    for gap in (0.01 * noise(100_003, seed=1), 0.02 * honest, spike):
        assert traced_gap(honest + gap, honest, stripes).norm().item() == pytest.approx(gap.norm().item(), rel=0.08)


@pytest.mark.parametrize("codec", [Int4(), Sign()])
def test_an_excerpt_passes_an_honest_code_and_shows_a_wide_lie_or_a_heavy_one(codec):
    length = 1_000_003
    honest, estimate, stripes = noise(length), noise(length, seed=1), stripes_of(length, 3, 4, True)

    def gap_of(sent):
        excerpts = []
        for stripe in stripes:
            code = codec.encode(sent[stripe], estimate[stripe])
            row = codec.decode(code, estimate[stripe], torch.empty(width_of(stripe)))
            excerpts.append(excerpt(row, code, estimate[stripe], length))
        assert sum(len(each["estimate"]) for each in excerpts) < length / 14
        return gap_to_excerpts(codec, excerpts, stripes, honest)

    assert not gap_of(honest).any()
    assert gap_of(honest * 1.05).any()
    assert gap_of(honest.index_fill(0, torch.tensor(length - 5), 500.0)).any()


SLICEABLE = [
    entry["name"]
    for entry in describe("rules")
    if entry.get("kind") == "rule"
    and RULES.find(entry["name"], "rule").built_in
    and not Chain.build([Plugin(entry["name"])], 2).unsliceable
]


@pytest.mark.parametrize("name", [*SLICEABLE, "nnm+median", "bucketing+krum", "arc+caf"])
def test_a_rule_on_stripes_of_unequal_widths_gives_its_result_on_whole_rows(name):
    shapes = {"table": (20, 10), "first": (300, 230), "bias": (300,), "last": (5, 100)}
    stripes, chain = [slice(0, 512), slice(512, 67_072), slice(67_072, 70_000)], Chain.build([Plugin(name)], 2)
    context = Context(seed=3, layers=slices_of(shapes), shapes=shapes, embeddings=frozenset({"table"}))
    rows = noise(13, 70_000) * torch.linspace(1, 1.6, 13)[:, None] + noise(70_000, seed=1)
    rows[:2] -= 3
    adder = Adder(3)
    adder.serve(1)

    def on(owner):
        slices = Stripes(70_000, stripes[owner], partial(adder.total, 1, owner))
        try:
            return chain(rows[:, stripes[owner]].clone(), 2, replace(context, slices=slices), checked=True).vector
        finally:
            adder.serve(None)

    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(on, range(3)))
    torch.testing.assert_close(torch.cat(parts), chain(rows, 2, context).vector, rtol=1e-4, atol=1e-4)


def test_a_sum_that_a_shard_has_left_lets_the_others_go():
    adder = Adder(2)
    adder.serve(7)
    threading.Timer(0.01, adder.serve, [None]).start()
    with pytest.raises(Abandoned):
        adder.total(7, 0, np.ones(2))


def test_a_worker_never_joins_pieces_of_two_models_and_holds_no_more_than_two():
    pieces = ModelPieces(Spec(1, 0, {"grad": Form({"row": 4})}, torch.float32))

    def put(start, tag):
        pieces.take_from(Piece(start, tag, torch.tensor([tag, tag + 0.5])).request("grad", 1))

    put(0, 10), put(2, 20), put(2, 30)
    assert pieces.joined("grad", [10, 30]).tolist() == [10, 10.5, 30, 30.5] and pieces.joined("grad", [10, 20]) is None
    for start in range(4, 100):
        put(start, start + 100)
    assert sum(pieces.joined("grad", [tag]) is not None for tag in range(200)) <= 4
