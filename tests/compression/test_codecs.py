"""What each codec makes of a vector, on paper and against numpy, and which codes it refuses."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd.link.codecs.compiled import CompiledBlockwise
from quorumsgd.link.codecs.int4 import Int4
from quorumsgd.link.codecs.int8 import Int8
from quorumsgd.link.codecs.sign import Sign
from quorumsgd.link.codecs.top_k import TopK

CODECS = [Int8(), Int4(), Sign(), TopK(share=0.25)]
every_codec = pytest.mark.parametrize("codec", CODECS, ids=repr)


def received(codec, vector, estimate=None):
    estimate = torch.zeros_like(vector) if estimate is None else estimate
    code = codec.encode(vector, estimate)
    assert codec.flaw(code, len(vector)) is None
    return codec.decode(code, estimate, torch.empty_like(estimate))


def normal(length, seed=0, dtype=torch.float32):
    return torch.randn(length, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("codec", "vector", "expected"),
    [
        (Int4(), [3.5, -1.2, 0.3, 0.2], [3.5, -1, 0.5, 0]),  # steps of 3.5 / 7
        (Int8(), [-254, 2.9, 3.1, 0], [-254, 2, 4, 0]),
        (Sign(), [48, -16] + [0] * 62, [1, -1] + [1] * 62),
        (TopK(share=0.5), [1, -4, 2, 3], [0, -4, 0, 3]),
    ],
)
def test_known_answers(codec, vector, expected):
    estimate = torch.full((len(vector),), 8.0)
    decoded = received(codec, torch.tensor(vector) + estimate, estimate) - estimate
    assert decoded.tolist() == pytest.approx(expected, rel=0.01)  # a scale is rounded to bfloat16


@pytest.mark.parametrize(
    ("codec", "nbytes"), [(Int8(), 6600), (Int4(), 3400), (Sign(), 1000), (TopK(), 64 * 6)], ids=repr
)
def test_the_size_of_a_code_for_6400_numbers(codec, nbytes):
    code = codec.encode(normal(6400), torch.zeros(6400))
    assert sum(part.nbytes for part in code.values()) == codec.nbytes(6400) == nbytes


@given(st.sampled_from([(Int8(), 127), (Int4(), 7)]), st.integers(1, 300), st.integers(-20, 20), st.integers(0, 99))
def test_a_number_is_off_by_at_most_half_a_step_of_its_own_block(kind, length, exponent, seed):
    (codec, levels), vector = kind, normal(length, seed) * 10.0**exponent * (1 + 99 * (torch.arange(length) < 64))
    errors = (received(codec, vector) - vector).abs().numpy()
    for start in range(0, length, 64):
        assert errors[start : start + 64].max() <= 0.51 * np.abs(vector[start : start + 64].numpy()).max() / levels


@given(st.sampled_from(CODECS[:3]), st.integers(1, 700), st.integers(-44, 37), st.integers(0, 99))
def test_the_compiled_pass_gives_the_bits_of_plain_torch(codec, length, exponent, seed):
    vector, estimate = (normal(length, each) * 10.0**exponent for each in (seed, seed + 100))
    compiled = codec.encode(vector, estimate), received(codec, vector, estimate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledBlockwise, "_compiled_pass", lambda *_: 0)
        torch.testing.assert_close(
            compiled, (codec.encode(vector, estimate), received(codec, vector, estimate)), rtol=0, atol=0
        )


@every_codec
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_estimate_closes_in_on_a_vector_that_stands_still(codec, dtype):
    vector, estimate = normal(200, dtype=dtype), torch.zeros(200, dtype=dtype)
    for _ in range(60):
        codec.decode(codec.encode(vector, estimate), estimate, out=estimate)
    assert (estimate - vector).norm() < (0.05 if isinstance(codec, Sign) else 1e-6) * vector.norm()


@every_codec
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [3, 129])
def test_what_is_not_finite_does_not_arrive_finite(codec, value, place):
    vector = normal(130)
    vector[place] = value
    assert not received(codec, vector).isfinite().all()


@every_codec
def test_a_code_with_a_part_too_few_too_many_or_of_another_form_is_refused(codec):
    code = codec.encode(normal(200), torch.zeros(200))
    assert "parts" in codec.flaw(code | {"more": torch.zeros(1)}, 200)
    for name, part in code.items():
        assert "parts" in codec.flaw({key: each for key, each in code.items() if key != name}, 200)
        for wrong in (part[1:], part.repeat(2), part[None], part.double()):
            assert "wrong shape or dtype" in codec.flaw(code | {name: wrong}, 200)


@pytest.mark.parametrize("indices", [[-1, 2], [0, 4], [2, 2], [3, 1], [2**31 - 1, -(2**31)]])
def test_indices_outside_the_row_or_out_of_order_are_refused(indices):
    code = {"indices": torch.tensor(indices, dtype=torch.int32), "values": torch.ones(2, dtype=torch.bfloat16)}
    assert TopK(share=0.5).flaw(code, 4) == "its indices do not ascend within 0 to 3"


def test_of_equally_large_numbers_the_first_are_sent():
    code = TopK(share=0.5).encode(torch.tensor([1.0, -2, 2, 0, -2, 3, 2, 2]), torch.zeros(8))
    assert code["indices"].tolist() == [1, 2, 4, 5]


def test_the_mean_magnitude_is_summed_by_halves():
    vector = torch.zeros(64)
    vector[0] = 64.25  # the mean lies halfway between the scales 1 and 1 + 2^-7, and a tie rounds to 1
    vector[[1, 33]] = 2**-18  # either alone is lost in a float32 of 64, but these two meet first
    assert Sign().encode(vector, torch.zeros(64))["scales"].item() == 1 + 2**-7
    assert Sign().encode(vector[[0, *range(2, 33), 1, *range(33, 64)]], torch.zeros(64))["scales"].item() == 1


@every_codec
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "with ties"])
def test_a_gpu_encodes_to_the_same_code(codec, dtype, gpu):
    vector, estimate = normal(4_000_000).to(dtype).float(), torch.zeros(4_000_000)
    there = codec.encode(vector.to(gpu), estimate.to(gpu))
    assert all(part.equal(there[name].cpu()) for name, part in codec.encode(vector, estimate).items())


@every_codec
def test_a_gpu_decodes_to_the_same_bits(codec, gpu):
    vector, estimate = normal(1000), normal(1000, 1)
    code = {name: part.cpu() for name, part in codec.encode(vector.to(gpu), estimate.to(gpu)).items()}
    there = codec.decode(code, estimate.to(gpu), torch.empty(1000, device=gpu)).cpu()
    assert there.equal(codec.decode(code, estimate, torch.empty(1000)))
    assert (there - vector).norm() < 0.7 * (estimate - vector).norm()
