"""The compiled passes of `sign` and `top_k` against numpy, for each instruction set."""

import numpy as np
import pytest
import torch
from llvmlite import binding

from quorumsgd.aggregators.kernels import compiler
from quorumsgd.aggregators.kernels.emitter import Machine
from quorumsgd.link.codecs import largest, programs
from quorumsgd.link.codecs.sign import Sign
from quorumsgd.link.codecs.top_k import TopK

LENGTH = 64 * 300 + 37


def vectors() -> dict[str, np.ndarray]:
    rng, places = np.random.default_rng(0), np.arange(LENGTH)
    normal = rng.normal(size=LENGTH)
    kinds = {
        "normal": normal,
        "many ties": normal.round(),
        "zeros of both signs": 0 * normal,
        "fewer than are sent": normal * (places % 500 == 499),
        "denormal": normal * 1e-40,
        "rising": places,
        "large only where the sample looks": normal * np.where(places % 13 == 0, 100, 1),  # 13 is the root of 193
        "large only elsewhere": normal * (places % 13 != 0),
        "some not finite": np.where(places % 997 == 5, rng.choice([np.nan, np.inf, -np.inf], LENGTH), normal),
        "none finite": rng.choice([np.nan, np.inf, -np.inf], LENGTH),
    }
    return {name: each.astype(np.float32) for name, each in kinds.items()}


@pytest.fixture(params=[None, ("haswell", "+avx,+avx2,+fma"), ("x86-64", "")], ids=["host", "AVX2", "SSE2"])
def instruction_set(request, monkeypatch):
    host = compiler.host()
    if request.param:
        if "+avx2" not in host.features:
            pytest.skip(f"this CPU cannot run code for {request.param[0]}")
        monkeypatch.setattr(compiler, "host", lambda: Machine(host.triple, *request.param))


def assert_same(actual, expected, name):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=name)


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.5])
def test_top_k_sends_what_a_stable_sort_puts_first(instruction_set, share):
    for name, vector in vectors().items():
        code = TopK(share=share).encode(torch.from_numpy(vector), torch.zeros(LENGTH))
        sizes = np.where(np.isnan(vector), np.inf, np.abs(vector))
        first = np.sort(np.argsort(-sizes, kind="stable")[: len(code["indices"])])
        assert code["indices"].tolist() == first.tolist(), name
        assert_same(code["values"], torch.from_numpy(vector[first]).bfloat16(), name)


@pytest.mark.parametrize("name", ["normal", "many ties", "zeros of both signs", "fewer than are sent"])
def test_a_shortlist_is_enough_and_leaves_most_numbers_out(name):
    indices, _ = largest._shortlist(torch.from_numpy(vectors()[name]), torch.zeros(LENGTH), 193)
    assert 193 <= len(indices) < LENGTH / 20


def test_sign_packs_and_unpacks_as_numpy_does(instruction_set):
    for name, vector in vectors().items():
        blocks = np.pad(vector, (0, -LENGTH % 64)).reshape(-1, 64)
        sums = np.abs(blocks)
        while sums.shape[1] > 1:
            sums = np.add(*np.split(sums, 2, axis=1))
        scales = torch.from_numpy(sums / 64).bfloat16()
        packed = np.packbits((blocks >= 0).reshape(-1, 8, 8), axis=1, bitorder="little")
        signed = torch.from_numpy(np.where(blocks >= 0, 1, -1)) * scales.float()

        code = Sign().encode(torch.from_numpy(vector), torch.zeros(LENGTH))
        assert code["levels"].tolist() == packed.flatten().tolist(), name
        assert_same(code["scales"], scales.flatten(), name)
        assert_same(Sign().decode(code, torch.zeros(LENGTH), torch.empty(LENGTH)), signed.flatten()[:LENGTH], name)


@pytest.mark.parametrize("program", [(programs.encode_signs, 1), (programs.decode_signs, 1), (programs.shortlist,)])
def test_each_program_compiles_for_arm(program):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = Machine("aarch64-unknown-linux-gnu", "generic", "+neon")
    assert compiler.machine_code(arm, compiler.emit(arm, *program))[18] == 183  # EM_AARCH64
