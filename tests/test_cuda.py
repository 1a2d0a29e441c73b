"""What only a GPU can show."""

import pytest
import torch

from quorumsgd import aggregate, run
from tests.aggregators.test_against_reference import CASES, sample
from tests.aggregators.test_kernels import check_against_numpy
from tests.methods.test_on_the_runtime import JOBS, TRUSTING

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def test_the_kernels_agree_with_numpy():
    from quorumsgd.aggregators.kernels import kernels_for

    check_against_numpy(kernels_for(torch.device("cuda")), "cuda", d=300_001)


@pytest.mark.parametrize(("rule", "options"), CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_rules_stay_on_the_device_and_agree_with_the_cpu(rule, options, dtype):
    rows = sample(12, 5003, 2).to(dtype)
    rows[4, 7] = torch.nan
    result = aggregate(rows.cuda(), rule, f=2, **options)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), aggregate(rows, rule, f=2, **options), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("keys", [{}, {"transport": "inprocess"}, {"precision": "float16"}, {"wire": "bfloat16"}])
def test_training_under_attack_and_a_resume(tmp_path, keys):
    job = {"device": "cuda", "workers": 5, "f": 1, "attack": "optimal_ipm", "steps": 100} | keys
    run(job, tmp_path)
    assert run(job | {"steps": 200}, tmp_path, resume=True)["accuracy"] > 0.85


@pytest.mark.parametrize("name", JOBS | TRUSTING)
def test_each_method_trains_on_a_gpu(name):
    summary = run((JOBS | TRUSTING)[name] | {"device": "cuda", "transport": "inprocess"})
    assert (summary["status"], summary["steps"]) == ("finished", 10)
