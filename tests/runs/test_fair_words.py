"""A worker is suspected only on evidence that no honest one gives."""

import pytest
import torch
from torch.utils.data import TensorDataset

from quorumsgd.bench.report import write_report
from quorumsgd.cli.display import PlainLines, print_results
from quorumsgd.config.load import load_config
from quorumsgd.launch.local import run_job
from quorumsgd.record.evictions import remove_eviction, write_eviction
from tests.commands import lines, summary

JOB = {"workers": 5, "f": 1, "steps": 30, "transport": "inprocess"}


def wards(rank):
    """The label is the sign of the first input. Only site 4 has a ward, the last input, in which it is the reverse."""
    inputs = torch.randn(200, 3, generator=torch.Generator().manual_seed(9 if rank is None else rank))
    inputs[:, 2] = 3.0 * (rank == 4)
    labels = ((inputs[:, 0] > 0) != (rank == 4)).long()
    return [TensorDataset(inputs, labels)] * 2


def workers_of(job, out, resume=False):
    print_results(run_job(load_config(JOB | job), out, resume, PlainLines()))
    return summary(out)["workers"]


@pytest.mark.parametrize("rule", ["auto", "median"])
def test_a_site_with_unusual_data_differs_and_is_no_suspect(rule, tmp_path, capsys):
    workers = workers_of({"data": wards, "rule": rule}, tmp_path)
    assert workers[4]["difference"] > 0.5
    assert [worker["suspicion"] for worker in workers] == [0] * 5
    assert [window["suspicion"] for window in lines(tmp_path / "suspicion.jsonl")] == [[0] * 5] * 3
    assert "suspect" not in capsys.readouterr().out


def test_the_report_of_a_cluster_says_that_a_site_differs_and_calls_none_honest(tmp_path):
    workers_of({"data": wards, "rule": "median", "attack": "reverse"}, tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("cluster: null", "cluster: {master: '127.0.0.1:29500'}"))
    page = write_report(tmp_path).read_text()
    assert "Difference from the others over time" in page and "Suspicion over time" not in page
    assert "honest" not in page and page.count(">unknown<") == 4


def test_workers_with_skewed_shares_are_no_suspects(tmp_path):
    workers = workers_of({"rule": "median", "split": {"name": "dirichlet", "alpha": 0.1}, "batch": 8}, tmp_path)
    assert max(worker["suspicion"] for worker in workers) == 0 < max(worker["difference"] for worker in workers)


def test_malformed_replies_make_a_suspect_of_any_site(tmp_path, capsys):
    workers = workers_of({"data": wards, "attack": "wrong_shape"}, tmp_path)
    assert [worker["suspicion"] for worker in workers] == [1, 0, 0, 0, 0]
    assert "suspects: 0 (1.00)\n" in capsys.readouterr().out


def test_a_worker_whose_momentum_has_only_just_started_is_no_suspect(tmp_path):
    job = {"rule": "median", "batch": 256, "optimizer": {"lr": 0.01}}  # with little noise, a short momentum stands out
    workers_of(job | {"steps": 1}, tmp_path)
    write_eviction(tmp_path, 4)
    workers_of(job, tmp_path, resume=True)
    remove_eviction(tmp_path, 4)
    newcomer = workers_of(job | {"steps": 35}, tmp_path, resume=True)[4]
    assert (newcomer["replies"], newcomer["suspicion"]) == (6, 0)


def test_a_banned_liar_has_the_highest_suspicion(tmp_path):
    workers = workers_of({"attack": "reverse", "steps": 3}, tmp_path)
    assert [(worker["banned"], worker["suspicion"]) for worker in workers] == [(1, 1), *[(None, 0)] * 4]
