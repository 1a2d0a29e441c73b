from itertools import product

import numpy as np
import pytest
import torch
from llvmlite import binding

from quorumsgd.aggregators.kernels import compiler, programs, selection, sort_programs, threads
from quorumsgd.aggregators.kernels.cpu import CpuKernels
from quorumsgd.aggregators.kernels.emitter import Element, Machine
from quorumsgd.aggregators.kernels.network import comparators
from quorumsgd.aggregators.kernels.plain import Kernels
from tests.aggregators.kernel_checks import check_against_numpy, check_floors, check_sorts

PROGRAMS = [
    (sort_programs.rank_mean, Element.FLOAT32, sort_programs.Fixed(15, range(7, 8), (7, 8, 0)), 1, 4, False),
    (sort_programs.rank_mean, Element.FLOAT64, None, 8, 8, True),
    (programs.mix, Element.FLOAT32, 4, 5, False),
    (programs.mix, Element.FLOAT32, 4, 5, True),
    (programs.sign_sums, Element.FLOAT32),
    (programs.added_to, Element.FLOAT32),
    (programs.census, Element.FLOAT32),
    (selection.fill_bracket, Element.FLOAT32),
    (programs.dense_mix, Element.FLOAT32, 4),
    (programs.pair_sums, Element.FLOAT32, 4, "scaled", False),
    (programs.pair_sums, Element.FLOAT32, 4, "rescaled", False),
    (programs.pair_sums, Element.FLOAT16, 4, "rescaled", True),
    (sort_programs.clamped_sum, Element.FLOAT32, sort_programs.Fixed(15, range(5, 10), (5, 10)), 1),
    (programs.variances, Element.FLOAT32),
    (programs.row_sums, Element.FLOAT32, Element.FLOAT64, "distance"),
    (programs.row_sums, Element.BFLOAT16, Element.BFLOAT16, "distance"),
]


@pytest.mark.parametrize("kind", [CpuKernels, Kernels])
def test_kernels_agree_with_numpy(kind):
    check_against_numpy(kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [CpuKernels, Kernels])
def test_the_floors_are_those_of_a_full_sort(kind, dtype):
    check_floors(kind, dtype)


def test_the_floors_are_right_when_the_sample_misleads(monkeypatch):
    monkeypatch.setattr(selection, "DEVIATIONS", 0.1)  # so that the bounds often miss, and the room between overflows
    check_floors(CpuKernels)


def test_ordinary_rows_need_no_full_selection_on_any_number_of_threads(monkeypatch):
    rows = torch.randn(9, 100_003, generator=torch.Generator().manual_seed(0))
    expected = Kernels(rows, np.arange(9)).floors([slice(0, 100_003)], 70_000)
    monkeypatch.delattr(Kernels, "floors")
    with threads.kernel_threads(3):
        assert (CpuKernels(rows, np.arange(9)).floors([slice(0, 100_003)], 70_000) == expected).all()


@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("haswell", "+avx,+avx2,+fma")])
def test_code_for_older_x86_cpus_agrees_too(monkeypatch, cpu, features):
    host = compiler.host()
    if not host.triple.startswith("x86_64") or features and "+avx2" not in host.features:
        pytest.skip(f"this CPU cannot run code for {cpu}")
    monkeypatch.setattr(compiler, "host", lambda: Machine(host.triple, cpu, features))
    check_against_numpy(CpuKernels)
    check_floors(CpuKernels)
    check_sorts(np.random.default_rng(0).standard_normal((130, 70)).astype(np.float32))
    monkeypatch.setattr("quorumsgd.aggregators.kernels.cpu.WORTH_UNROLLING", 0)
    check_against_numpy(CpuKernels)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program[0].__name__)
def test_each_kernel_compiles_for_arm(program):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = Machine("aarch64-unknown-linux-gnu", "generic", "+neon")
    code = compiler.machine_code(arm, compiler.emit(arm, *program))
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64


@pytest.mark.parametrize("n", range(1, 12))
def test_the_pruned_network_gathers_the_wanted_ranks(n):
    columns = np.array(list(product((0, 1), repeat=n))).T  # a network that sorts all zeros and ones sorts anything
    for f in range((n + 1) // 2):
        wires = columns.copy()
        for a, b in comparators(n, range(f, n - f)):
            wires[a], wires[b] = np.minimum(wires[a], wires[b]), np.maximum(wires[a], wires[b])
        assert (wires[f : n - f].sum(0) == np.sort(columns, 0)[f : n - f].sum(0)).all()


def test_results_do_not_depend_on_the_threads(monkeypatch):
    kernels = CpuKernels(torch.randn(9, 400_003), np.arange(9))

    def results(count):
        with threads.kernel_threads(count):
            return kernels.distances(False).tobytes(), kernels.rank_mean(2, 7, None, torch.float32)[0].numpy().tobytes()

    alone = results(1)
    assert results(2) == results(5) == alone
    monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    assert results(3) == alone


def test_machine_code_is_compiled_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compilations, compile_code = [], compiler.machine_code
    monkeypatch.setattr(compiler, "machine_code", lambda *given: compilations.append(1) or compile_code(*given))
    monkeypatch.setattr(compiler, "compiled", compiler.compiled.__wrapped__)

    def median_in_a_new_process():
        monkeypatch.setattr(compiler, "_LIBRARIES", {})
        monkeypatch.setattr(compiler, "_linker", binding.create_lljit_compiler)
        return CpuKernels(torch.tensor([[3.0], [1], [2]]), np.arange(3)).rank_mean(1, 2, None, torch.float32)[0].item()

    compiler._linker()
    assert (median_in_a_new_process(), median_in_a_new_process(), len(compilations)) == (2, 2, 1)
    (cached,) = (tmp_path / "quorumsgd/kernels").iterdir()
    cached.write_bytes(cached.read_bytes()[:-9])
    assert (median_in_a_new_process(), len(compilations)) == (2, 2)
