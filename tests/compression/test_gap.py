"""How far a vector is from having a code: on paper, against an optimiser, and for codes that no vector has."""

import logging
import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.link.codecs.base import Codec
from quorumsgd.link.codecs.int4 import Int4
from quorumsgd.link.codecs.int8 import Int8
from quorumsgd.link.codecs.sign import Sign
from quorumsgd.link.codecs.top_k import TopK
from quorumsgd.plan.prepare import prepare

CODECS = [Int8(), Int4(), Sign(), TopK(share=0.25)]
every_codec = pytest.mark.parametrize("codec", CODECS, ids=repr)


def normal(length, seed, dtype=torch.float32):
    return torch.randn(length, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def code_of(codec, vector):
    return codec.encode(vector, torch.zeros_like(vector))


def gap_of(codec, code, vector):
    return codec.gap(code, vector, torch.zeros_like(vector))


def are_equal(one, other):
    return all(one[name].equal(other[name]) for name in one)


@pytest.mark.parametrize(
    ("codec", "encoded", "honest", "expected"),
    [
        (Int4(), [7, 2, -3], [7, 2.75, -2], [0, -0.25, -0.5]),  # with a scale of 1, level 2 ends at 2.5
        (Int4(), [7, 2], [7.25, 2], [-0.25, 0]),  # nothing exceeds 7 scales
        (Int4(), [7, -7], [6.5, -6.75], [0, 6.75 - 7 * 255 / 256]),  # the nearer one must outgrow the scale below
        (Sign(), [32, -32], [32, 0.5], [16.1875, -16.1875]),  # a sum of 64 x (1 - 2^-9) is 32.375 more than 32 - 0.5
        (Sign(), [63, 1], [64, -1], [0, 1]),
        (TopK(share=0.5), [1, 0], [1, 1 + 2**-8], [2**-9, -(2**-9)]),  # they meet halfway
        (TopK(share=0.5), [1, 0], [1, -2], [2**-8, 1 - 2**-8]),  # more than 1 + 2^-8 would not round to 1
    ],
)
def test_known_answers(codec, encoded, honest, expected):
    code = code_of(codec, torch.tensor(encoded).float())
    assert gap_of(codec, code, torch.tensor(honest).float()).tolist() == pytest.approx(expected, abs=1e-6)


@every_codec
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_is_zero_just_for_equal_codes_and_no_longer_than_the_way_to_the_encoded_vector(codec, dtype):
    outcomes = set()
    for seed, (length, size, noise) in enumerate(product([1, 64, 200, 3000], [1e-9, 1, 1e9], [1e-7, 1e-5, 1e-3, 1])):
        honest, estimate, error = (size * normal(length, 3 * seed + each, dtype) for each in range(3))
        encoded = honest + noise * error
        code = codec.encode(encoded, estimate)
        gap = codec.gap(code, honest, estimate)
        is_same = are_equal(code, codec.encode(honest, estimate))
        assert (gap.dtype, gap.shape, bool(gap.norm() == 0)) == (dtype, honest.shape, is_same)
        assert gap.norm() <= (encoded - honest).norm() + 2e-7 * (honest - estimate).norm()
        outcomes.add(is_same)
    assert outcomes == {True, False}


@every_codec
@pytest.mark.parametrize("noise", [1e-3, 0.1, 3])
def test_the_change_does_lead_to_the_code_so_a_liar_has_no_more_room(codec, noise):
    """It ends on the border. A little further, towards a vector that has the code, the encoder must agree."""
    for seed in range(30):
        honest = normal(150, seed, torch.float64)
        encoded = honest + noise * normal(150, seed + 100, torch.float64)
        code = code_of(codec, encoded)
        border = honest + gap_of(codec, code, honest)
        if codec in (Int8(), Int4()):
            encoded = with_the_same_peaks(codec, code, border)
        assert are_equal(code_of(codec, border.lerp(encoded, 0.02)), code)


def with_the_same_peaks(codec, code, vector):
    """The vectors with one code of whole numbers are convex only as far as the same number is each block's largest."""
    steps = code["scales"].double().repeat_interleave(64)[: len(vector)]
    decoded = codec.decode(code, torch.zeros_like(vector), torch.empty_like(vector))
    is_peak = torch.cat([block.abs() == block.abs().max() for block in vector.split(64)])
    levels = (decoded.abs() / steps + 0.499 * is_peak).clamp(max=2 ** (codec.bits - 1) - 1.01)
    return decoded.sign() * levels * steps


def bfloat16_beside(size, direction):
    return float(torch.nextafter(torch.tensor(size).bfloat16(), torch.tensor(direction * math.inf).bfloat16()))


def span_of(size):
    return [(size + bfloat16_beside(size, direction)) / 2 for direction in (-1, 1)]


def convex_pieces(codec, code, length):
    """Yield the differences with this code as functions that must not be negative, from each codec's definition."""
    decoded = codec.decode(code, torch.zeros(length), torch.empty(length)).double().numpy()
    signs = np.sign(decoded)
    if isinstance(codec, TopK):
        sent = decoded != 0
        least, most = np.array([span_of(size) for size in abs(decoded[sent])]).T
        sizes = lambda x: (signs * x)[sent]  # noqa: E731
        above_the_rest = lambda x: (sizes(x)[:, None] - np.r_[x[~sent], -x[~sent]]).ravel()  # noqa: E731
        yield lambda x: np.r_[sizes(x) - least, most - sizes(x), above_the_rest(x)]
        return
    scale = float(code["scales"])
    if isinstance(codec, Sign):
        least, most = span_of(scale)
        yield lambda x: np.r_[signs * x, signs @ x - 64 * least, 64 * most - signs @ x]
        return
    top = 2 ** (codec.bits - 1) - 1
    for peak in np.flatnonzero(abs(decoded) >= (top - 1) * scale):
        yield lambda x, peak=peak: np.r_[
            x - decoded + scale / 2,
            decoded + scale / 2 - x,
            top * scale - signs * x,
            signs[peak] * x[peak] - top * bfloat16_beside(scale, -1),
        ]


def distance_to(piece, point):
    found = minimize(
        lambda x: ((x - point) ** 2).sum(),
        point,
        jac=lambda x: 2 * (x - point),
        constraints={"type": "ineq", "fun": piece},
        method="SLSQP",
        tol=1e-13,
    )
    return math.sqrt(found.fun) if piece(found.x).min() > -1e-7 else math.inf


@every_codec
def test_it_is_as_long_as_an_optimiser_finds(codec):
    for seed, noise in product(range(10), [0.003, 0.03, 1]):
        honest = normal(8, seed, torch.float64)
        if seed % 2:  # all are about as large, so that any may be the peak or among the largest
            honest = honest.sign() + 0.003 * honest
        code = code_of(codec, honest + noise * normal(8, seed + 100, torch.float64))
        expected = min(distance_to(piece, honest.numpy()) for piece in convex_pieces(codec, code, 8))
        assert float(gap_of(codec, code, honest).norm()) == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("codec", "encoded", "honest"),
    [
        (Int4(), [7, 2.6], [7, 2.5]),
        (Sign(), [64, -1e-30], [64, 0]),
        (TopK(share=0.5), [1.001, 1], [1, 1]),
        (TopK(share=0.5), [1, 1.001], [1, 1]),
    ],
)
def test_a_tie_that_went_the_other_way_is_next_to_no_gap(codec, encoded, honest):
    code, honest = code_of(codec, torch.tensor(encoded).float()), torch.tensor(honest).float()
    length = float(gap_of(codec, code, honest).norm())
    assert length < 1e-8
    assert (length == 0) == are_equal(code, code_of(codec, honest))


@pytest.mark.parametrize("codec", CODECS[:3], ids=repr)
@pytest.mark.parametrize("length", [64, 3])
@pytest.mark.parametrize("scale", [-1.0, -0.0, math.inf, math.nan])
def test_no_vector_has_a_scale_that_is_negative_or_not_finite(codec, length, scale):
    honest = normal(length, 0)
    code = code_of(codec, honest) | {"scales": torch.tensor([scale]).bfloat16()}
    assert gap_of(codec, code, honest).norm() == math.inf


@pytest.mark.parametrize(
    ("scale", "levels"),
    [(100, [0, 0]), (2, [4, 1]), (1, [7, -8]), (1, [7, 2, 1]), (0, [7, 2]), (2**-101, [7, 2])],
    ids=["all rounded away", "coarser than need be", "below the lowest level", "past the end", "no scale", "too fine"],
)
def test_levels_that_no_vector_has_are_infinitely_far_even_if_they_round_right(scale, levels):
    stored = torch.tensor(levels + [0] * (64 - len(levels))).add(8).to(torch.uint8)
    code = {"scales": torch.tensor([scale]).bfloat16(), "levels": stored[:32] | stored[32:] << 4}
    assert gap_of(Int4(), code, torch.tensor([7.0, 2.0])).norm() == math.inf


def test_sending_the_right_values_of_small_numbers_is_as_far_off_as_the_large_ones_that_it_hides():
    code = {"indices": torch.tensor([2], dtype=torch.int32), "values": torch.zeros(1).bfloat16()}
    assert gap_of(TopK(share=0.25), code, torch.tensor([3.0, -4, 0, 0])).tolist() == pytest.approx([-3, 4, 0, 0])


@every_codec
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_is_infinitely_far_from_what_is(codec, value):
    finite = normal(130, 0)
    broken = finite.index_fill(0, torch.tensor(70), value)
    assert gap_of(codec, code_of(codec, finite), broken).norm() == math.inf
    assert gap_of(codec, code_of(codec, broken), finite).norm() == math.inf
    assert not gap_of(codec, code_of(codec, broken), broken).any()


@every_codec
def test_a_gpu_finds_the_same_gap(codec, gpu):
    honest = normal(1000, 0)
    code = code_of(codec, honest + 0.1 * normal(1000, 1))
    torch.testing.assert_close(gap_of(codec, code, honest.to(gpu)).cpu(), gap_of(codec, code, honest))


@dataclass(frozen=True)
class Halves(Codec):
    def layout(self, length):
        return {"values": (length, torch.float16)}

    def encode(self, vector, estimate):
        return {"values": (vector - estimate).half()}

    def decode(self, code, estimate, out):
        return torch.add(estimate, code["values"], out=out)


def test_a_codec_that_cannot_measure_a_gap_is_refused_only_under_an_audit():
    job = {"compress": Halves, "f": 1, "rule": "median"}
    assert isinstance(prepare(load_config(job)).codec, Halves)
    with pytest.raises(QuorumError, match=r"audit needs .*, but compress is .*Halves: without `shortest_change`"):
        prepare(load_config(job | {"audit": 1}))


def test_with_such_a_codec_the_default_is_a_vote_and_says_why(caplog):
    caplog.set_level(logging.INFO, "quorumsgd")
    result = run({"compress": Halves, "workers": 5, "f": 1, "steps": 1, "transport": "inprocess"})
    assert result["defence"] == "voted" and "without `shortest_change`" in caplog.text
