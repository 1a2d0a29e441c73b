"""The Triton kernels without a GPU: in Triton's interpreter, compiled for a GPU, and where Triton cannot work."""

import importlib
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from quorumsgd.aggregators import kernels
from quorumsgd.aggregators.kernels import trial
from quorumsgd.aggregators.kernels.plain import Kernels
from tests.aggregators.kernel_checks import check_against_numpy, check_sorts

triton = pytest.importorskip("triton")
cuda = importlib.import_module("quorumsgd.aggregators.kernels.cuda")


def check_ties_and_extremes(kind, device="cpu"):
    def of(rows, dtype=torch.float32):
        return kind(torch.tensor(rows, dtype=dtype, device=device), np.arange(len(rows)))

    # The median is 5, and 7 and 3 are equally near it. The earlier row wins: (5 + 7) / 2, and then (5 + 3) / 2.
    assert of([[7, 3], [5, 5], [3, 7]]).rank_mean(1, 2, 2, torch.float32)[0].tolist() == [6, 4]
    assert of([[1.5e308], [1.5e308]], torch.float64).rank_mean(0, 2, None, torch.float64)[0].item() == 1.5e308
    assert of([[0.1, 0.7], [0.1, 0.7]]).distances(False, np.array([0.3, 0.3]))[0, 1] == 0
    assert of([[2.0**100], [0]]).distances(True)[0, 1] == 2.0**200
    assert not np.isfinite(of([[np.inf]]).distances(False)).any()
    large = of([[2.0**127], [1], [-(2.0**127)]])
    out = large.new_matrix(1, torch.float32)
    assert large.mix(np.array([[4.0, 0, 3]]), out) and out.item() == 2.0**127  # only the terms overflow a float32
    assert not large.mix(np.array([[4.0, 0, 0]]), out)


def check_many_rows_of_a_wider_matrix(kind, device="cpu"):
    wide = torch.randint(-9, 9, (19, 12), generator=torch.Generator().manual_seed(0)).float().to(device)
    take = np.arange(18, 0, -1)
    ours, plain = kind(wide[:, 1:6], take), Kernels(wide[:, 1:6], take)
    point, weights = wide[:5, 0].double(), np.arange(9.0 * 18).reshape(9, 18)
    # Sums of small integers are exact.
    assert (ours.distances(False) == plain.distances(False).round()).all()
    assert (ours.gram(False) == plain.gram(False)).all()
    assert (ours.dots(point) == plain.dots(point)).all()
    out, expected = wide.new_zeros(10, 7), wide.new_zeros(10, 7)
    assert ours.mix(weights, out[:9, :5]) and plain.mix(weights, expected[:9, :5])
    assert torch.equal(out, expected)


def check_in_the_interpreter():
    cuda.ENOUGH_PROGRAMS, cuda.MOST_STEPS = 1, 2  # so that three tiles make two spans, the last half empty
    check_against_numpy(cuda.TritonKernels, d=300, dtypes=[torch.float32])
    check_against_numpy(cuda.TritonKernels, d=5, dtypes=[torch.float64])
    check_ties_and_extremes(cuda.TritonKernels)
    check_many_rows_of_a_wider_matrix(cuda.TritonKernels)
    for n in (16, 17, 63, 65):  # each network, and none
        check_sorts((3 * np.random.default_rng(n).standard_normal((n, 40))).round(n % 2), cuda.TritonKernels)
    assert not trial.disagreements(cuda.TritonKernels, torch.device("cpu"))


def test_the_kernels_agree_with_numpy_in_the_interpreter():
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 needs a numpy before 2.4")
    script = "from tests.aggregators.test_triton import check_in_the_interpreter as check; check()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("check", [check_ties_and_extremes, check_many_rows_of_a_wider_matrix])
def test_the_hard_cases_hold_on_a_gpu(check):
    check(cuda.TritonKernels, "cuda")


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """Make each launch only compile for a GPU of some capability, and collect the results in a list."""
    from triton.backends.compiler import GPUTarget

    def start(capability, all_forms=False):
        compiled, run = [], triton.JITFunction.run
        driver = SimpleNamespace(
            get_current_device=lambda: tmp_path,  # Triton keeps programs by device, so this one starts with none
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

        def compile_only(*given, **named):
            compiled.append(run(*given, **named | {"warmup": True}))

        monkeypatch.setattr(cuda, "_COMPILED", set())
        if not all_forms:
            monkeypatch.setattr(cuda.TritonKernels, "_compile", lambda *_, **__: None)
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(type(triton.runtime.driver), "active", driver)
        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return start


def run_the_common_passes(matrix, take):
    passes = cuda.TritonKernels(matrix, take)
    passes.rank_mean(len(take) // 2, len(take) // 2 + 1, None, matrix.dtype)
    passes.mix(np.ones((1, len(take))), passes.new_matrix(1, matrix.dtype))
    passes.distances_to(matrix[1])
    passes.distances(False)
    passes.distances(False, np.ones(len(take)), passes.variances(np.ones(len(take)))[0])
    passes.clamped_sum(np.ones(len(take)), len(take) // 3)
    return passes


def test_fifteen_rows_fit_the_registers_of_an_h100(compile_for, tmp_path):
    compiled = compile_for(90)
    run_the_common_passes(torch.zeros(15, 1000), np.arange(15))
    check_registers(compiled, tmp_path)


def check_registers(compiled, tmp_path):
    assert compiled
    for program in compiled:
        (tmp_path / "program").write_bytes(program.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "program"]
        assert "STACK:0 " in subprocess.check_output(command, text=True), program.name
        assert not re.search(r"\b(atom|red)\.", program.asm["ptx"]), program.name


def test_each_pass_compiles_for_an_a100_in_float64(compile_for):
    compiled = compile_for(80)
    passes = run_the_common_passes(torch.zeros(3, 1000, dtype=torch.float64), np.arange(3))
    passes.rank_mean(1, 2, 2, torch.float32)
    passes.mix(np.ones((2, 3)), passes.new_matrix(2, torch.float64))
    passes.distances_to(None)
    passes.dots(torch.zeros(1000))
    cuda.TritonKernels(torch.zeros(9, 1000), np.arange(9)).gram(True, 1)
    assert len(compiled) == 12 and all(program.asm["cubin"] for program in compiled)


def test_another_length_pitch_or_choice_of_rows_needs_no_new_program(compile_for):
    compiled = compile_for(90)
    run_the_common_passes(torch.zeros(3, 1024), np.arange(3))
    run_the_common_passes(torch.zeros(5, 200_002)[:, 1:], np.array([4, 1, 2]))
    run_the_common_passes(torch.zeros(3, 1), np.arange(3))
    assert len({program.hash for program in compiled}) == 7


def test_the_largest_network_fits_the_registers_too(compile_for, tmp_path):
    compiled = compile_for(90)
    cuda.TritonKernels(torch.zeros(60, 1000), np.arange(60)).rank_mean(12, 48, None, torch.float32)
    check_registers(compiled, tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("first", [5, 60, 70])
def test_after_one_round_no_number_of_rows_or_overflow_needs_a_new_program(compile_for, monkeypatch, first, dtype):
    compile_for(90, all_forms=True)
    asked_for = set()

    def skip_the_compiler(key, fn, **_):
        asked_for.add((fn.name, key))
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip_the_compiler)

    def play(n, exact):
        passes = run_the_common_passes(torch.zeros(70, 10, dtype=dtype), np.arange(n))
        passes.rank_mean(n // 5, n - n // 5, n - n // 3, dtype)
        passes.mix(np.ones((n // 2, n)), passes.new_matrix(n // 2, dtype))
        passes.distances(exact)
        passes.gram(exact)

    play(first, exact=False)
    in_the_first_round = set(asked_for)
    for n in range(2, 71):
        play(n, exact=n % 2 == 0)
    assert asked_for == in_the_first_round != set()


@pytest.fixture
def choose(monkeypatch, caplog):
    """Choose kernels for two GPUs in a fresh process, with the trial on the CPU. Return them and the warnings."""
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(kernels, "_warned", threading.Lock())
    monkeypatch.setattr(kernels, "disagreements", lambda kind, _: trial.disagreements(kind, torch.device("cpu")))
    monkeypatch.setattr(kernels.log, "handlers", [caplog.handler])
    monkeypatch.setattr(kernels.log, "propagate", False)

    def for_two_gpus():
        (kind,) = {kernels.kernels_for.__wrapped__(torch.device("cuda", index)) for index in range(2)}
        return kind, caplog.messages

    return for_two_gpus


def test_kernels_that_pass_the_trial_are_used_without_a_warning(choose, monkeypatch):
    monkeypatch.setattr(cuda, "TritonKernels", kernels.CpuKernels)
    random_state = torch.get_rng_state()
    assert choose() == (kernels.CpuKernels, [])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_without_a_compiler_plain_torch_runs_after_one_warning(choose, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    kind, (warning,) = choose()
    assert kind is Kernels and "needs a C compiler" in warning and "Install gcc or clang" in warning


def test_a_compiler_that_does_not_exist_is_named(choose, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    kind, (warning,) = choose()
    assert kind is Kernels and "CC is 'no-such-cc'" in warning


def test_without_triton_plain_torch_runs_after_one_warning(choose, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    kind, (warning,) = choose()
    assert kind is Kernels and "Triton is not installed" in warning


def failing_with(error):
    def launch(*_, **__):
        raise error

    return launch


@pytest.mark.parametrize(
    "error",
    [
        subprocess.CalledProcessError(1, ["gcc", "driver.c"]),
        AssertionError("libcuda.so cannot found!"),
        PermissionError(13, "Permission denied", "/.triton"),
        RuntimeError("no kernel image is available"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_launch_that_fails_is_named_in_one_warning(choose, monkeypatch, error):
    monkeypatch.setattr(cuda.TritonKernels, "_launch", failing_with(error))
    kind, (warning,) = choose()
    assert kind is Kernels and str(error) in warning and "TRITON_CACHE_DIR" in warning


def test_a_full_gpu_is_not_blamed_on_triton(choose, monkeypatch):
    monkeypatch.setattr(cuda.TritonKernels, "_launch", failing_with(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        choose()


def test_kernels_with_a_wrong_result_are_not_used(choose, monkeypatch):
    class OffByOneRank(Kernels):
        def rank_mean(self, low, high, keep, dtype):
            return super().rank_mean(low + 1, high + 1, keep, dtype)

    monkeypatch.setattr(cuda, "TritonKernels", OffByOneRank)
    kind, (warning,) = choose()
    assert kind is Kernels and "got rank_mean wrong" in warning
