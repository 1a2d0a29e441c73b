"""The CPU sorts any number of rows, and compiles for their number only where that pays."""

import numpy as np
import pytest
import torch

from quorumsgd import aggregate
from quorumsgd.aggregators.kernels import compiler, cpu, threads
from tests.aggregators.kernel_checks import check_sorts


def columns(n, dtype, d=70):
    """Every other column has small whole numbers, and so many ties."""
    values = np.random.default_rng(n).standard_normal((n, d)).astype(dtype)
    values[:, ::2] = (3 * values[:, ::2]).round()
    return values


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [3, 50, 128, 129, 136, 144, 257, 1001])
def test_any_number_of_rows_is_sorted(n, dtype):
    check_sorts(columns(n, dtype))


@pytest.mark.parametrize(("n", "dtype"), [(15, np.float32), (22, np.float64)])
def test_unrolled_programs_give_the_bits_of_those_with_a_table(monkeypatch, n, dtype):
    tabled = check_sorts(columns(n, dtype))
    monkeypatch.setattr(cpu, "WORTH_UNROLLING", 0)
    assert check_sorts(columns(n, dtype)) == tabled


def test_threads_sort_many_rows_on_wires_of_their_own():
    rows = torch.from_numpy(columns(131, np.float32, d=13_000))
    with threads.kernel_threads(3):
        assert torch.equal(aggregate(rows, "median"), rows.median(dim=0).values)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_value_among_many_rows_drops_its_row(value):
    rows = torch.from_numpy(columns(202, np.float32))
    rows[-1, -1] = value
    assert torch.equal(aggregate(rows, "median", f=1), rows[:-1].median(dim=0).values)


@pytest.mark.parametrize("rule", ["median", "trimmed_mean", "meamed", "scaled_caf"])
@pytest.mark.parametrize("n", [40, 200])
def test_lost_workers_need_no_new_program_for_short_rows(rule, n):
    rows = torch.from_numpy(columns(n, np.float32))
    aggregate(rows, rule, f=8)
    programs = compiler.compiled.cache_info().currsize
    for lost in range(1, 8):
        aggregate(rows[lost:], rule, f=8 - lost)
    assert compiler.compiled.cache_info().currsize == programs
