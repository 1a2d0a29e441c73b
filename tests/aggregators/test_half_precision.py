"""The CPU reads half precision in place. Widening is exact, so the result is that of float32 rows, rounded."""

import pytest
import torch

from quorumsgd import aggregate
from quorumsgd.aggregators.kernels import compiler
from quorumsgd.aggregators.kernels.emitter import Machine

RULES = ["average", "meamed", "multi_krum", "monna", "flag", "geometric_median", "scaled_caf", "nnm+trimmed_mean"]


def check_against_float32(rule, dtype, d=5003):
    rows = torch.randn(12, d, generator=torch.Generator().manual_seed(0)).to(dtype)
    rows[0] *= 8000
    rows[1, -1], rows[2, :9] = torch.nan, torch.finfo(dtype).tiny / 4
    ours, wide = (aggregate(each, rule, f=3, report=True) for each in (rows, rows.float()))
    assert torch.equal(ours.vector, wide.vector.to(dtype))
    assert wide.weights is None or torch.equal(ours.weights, wide.weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", [*RULES, "lasa", "foolsgold", "robust_lr"])
def test_a_rule_gives_the_rounded_result_of_float32_rows(rule, dtype):
    check_against_float32(rule, dtype)


def test_so_do_the_unrolled_programs_for_long_rows():
    check_against_float32("scaled_caf", torch.bfloat16, d=20_001)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_so_does_a_cpu_that_cannot_widen_float16(monkeypatch, dtype):
    if not (triple := compiler.host().triple).startswith("x86_64"):
        pytest.skip("this CPU cannot run code for x86-64")
    monkeypatch.setattr(compiler, "host", lambda: Machine(triple, "x86-64", ""))
    check_against_float32("multi_krum", dtype)
