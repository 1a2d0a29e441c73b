"""Rules keep numpy's BLAS on one thread, and leave the user's count as it was."""

import threading

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

from quorumsgd import aggregate
from quorumsgd.aggregators import blas


@pytest.fixture
def counts():
    """Set the user's count to 3, and return a function that reads it."""
    libraries = ThreadpoolController().select(threading_layer="pthreads")
    if not libraries.lib_controllers:
        pytest.skip("this BLAS has no threads of its own")
    blas._libraries.cache_clear()  # other tests may have loaded scipy's since
    with libraries.limit(limits=3):
        yield lambda: {library["num_threads"] for library in libraries.info()}


@pytest.mark.parametrize(
    ("rule", "solver"), [("scaled_caf", "eigh"), ("flag", "eigh"), ("smea", "eigvalsh"), ("reputation", "inv")]
)
def test_a_rule_solves_on_one_thread_and_puts_the_count_back(counts, monkeypatch, rule, solver):
    seen, solve = set(), getattr(np.linalg, solver)
    monkeypatch.setattr(np.linalg, solver, lambda matrix: seen.update(counts()) or solve(matrix))
    aggregate(torch.randn(9, 50, generator=torch.Generator().manual_seed(0)), rule, f=2)
    assert (seen, counts()) == ({1}, {3})


def test_the_count_comes_back_when_the_last_of_two_overlapping_calls_ends_even_by_an_error(counts):
    entered, may_leave = threading.Event(), threading.Event()

    @blas.one_blas_thread
    def other_call():
        entered.set()
        may_leave.wait()

    other = threading.Thread(target=other_call)
    other.start()
    entered.wait()
    with pytest.raises(KeyError), blas.one_blas_thread:
        may_leave.set()
        other.join()
        assert counts() == {1}
        raise KeyError
    assert counts() == {3}
