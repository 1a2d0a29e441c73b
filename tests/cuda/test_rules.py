"""Every rule and pre-aggregator gives on a GPU what it gives on the CPU."""

import pytest
import torch

from quorumsgd import aggregate
from quorumsgd.aggregators.kernels import kernels_for
from tests.aggregators.kernel_checks import check_against_numpy
from tests.cuda.plugins import EVERY_RULE

CHAINS = ["arc+caf", "nnm+trimmed_mean", "nnm+krum", "arc+nnm+meamed", "arc+bulyan", "nnm+cge", "arc+dnc", "arc+flag"]
CASES = [
    *[(rule, {}) for rule in EVERY_RULE + CHAINS],
    ("multi_krum", {"m": 2}),
    ("flag", {"r": 3, "lambda_": 1.0}),
    ("flag", {"r": 2, "scale": "median_norm", "iterations": 2}),
    ("centered_clipping", {"tau": 3.0, "iterations": 3}),
]


def rows_with_faults(dtype):
    """Twelve rows of unlike spread around one centre. One is far off, and one holds a NaN."""
    noise = torch.randn(13, 5003, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows = noise[0] + noise[1:] * torch.linspace(0.5, 2, 12)[:, None]
    rows[9] *= -7
    rows[4, 7] = torch.nan
    return rows.to(dtype)


def test_the_kernels_agree_with_numpy(gpu, has_real_gpu):
    check_against_numpy(kernels_for(gpu), gpu, d=300_001 if has_real_gpu else 5003)


@pytest.mark.parametrize(("rule", "options"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_rules_stay_on_the_device_and_agree_with_the_cpu(gpu, has_real_gpu, rule, options, dtype):
    rows = rows_with_faults(dtype)
    if rule == "fltrust":
        options = {"root": rows[0]}
    if rule == "condense" and has_real_gpu:  # which may draw other numbers
        options = {"p": 1.0}
    result = aggregate(rows.to(gpu), rule, f=2, **options)
    assert result.device == gpu
    torch.testing.assert_close(result.cpu(), aggregate(rows, rule, f=2, **options), rtol=2e-3, atol=1e-4)


def test_rules_stay_on_the_last_gpu():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    rows = rows_with_faults(torch.float32).to(last)
    results = [aggregate(rows, rule, f=2) for rule in EVERY_RULE if rule != "fltrust"]
    assert {result.device for result in results} == {last}
