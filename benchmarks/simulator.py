"""The simulator against ByzFL, and against a bare loop of matrix products, taking turns on one thread.

First run: pip install seaborn && pip install --no-deps byzfl==0.0.11
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from benchmarks.bare_loop import bare_loop
from benchmarks.defences import STANDARD
from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.config.load import load_config
from quorumsgd.data.idx import fashion_mnist
from quorumsgd.plan.plan import Plan
from quorumsgd.plan.prepare import prepare
from quorumsgd.record.json_lines import METRICS, read_lines

SEEDS, MORE_SEEDS = (1, 2, 3), range(1, 8)
MEDIAN = STANDARD.base | {"rule": "median", "device": "cpu"}
IPM = {"attack": {"name": "ipm", "epsilon": 2}}
WIDER = MEDIAN | {"model": {"name": "mlp", "hidden": 100}, "rule": "trimmed_mean", "split": "iid", "steps": 200}
THEIR_RULES = {
    "median": {"name": "Median", "parameters": {}},
    "trimmed_mean": {"name": "TrMean", "parameters": {"f": 3}},
}


def timed(job: dict) -> tuple[float, float]:
    """Return the seconds of training, without the last evaluation, and the accuracy."""
    with tempfile.TemporaryDirectory() as out:
        summary = run(job | {"eval_every": 0, "checkpoint_every": 0}, out)
        return read_lines(Path(out, METRICS))[-1]["seconds"], summary["accuracy"]


def theirs(plan: Plan, train: Dataset, test: Dataset) -> tuple[float, float]:
    """The plan's job, with its shards and its first weights. ByzFL's attackers compute no gradients."""
    import byzfl

    config = plan.config
    torch.manual_seed(config.seed)
    byzfl.fed_framework.models.same_as_ours = lambda: nn.Sequential(deepcopy(plan.learner.model), nn.LogSoftmax(1))
    common = {"model_name": "same_as_ours", "device": "cpu", "optimizer_name": "SGD", "learning_rate": 0.1}
    common |= {"weight_decay": 0.0, "milestones": config.schedule.options.get("milestones", [])}
    common |= {"learning_rate_decay": config.schedule.options.get("gamma", 1.0)}
    own = {
        "loss_name": "NLLLoss",
        "LabelFlipping": False,
        "momentum": 0.9,
        "nb_labels": 10,
        "store_per_client_metrics": False,
    }
    shards = [Subset(train, share.tolist()) for share in plan.job.shares[config.f :]]
    clients = [byzfl.Client(common | own | {"training_dataloader": DataLoader(s, 32, shuffle=True)}) for s in shards]
    rule = {"aggregator_info": THEIR_RULES[plan.chain.name], "pre_agg_list": []}
    server = byzfl.Server(common | rule | {"test_loader": DataLoader(test, 256), "validation_loader": None})
    attacker = byzfl.ByzantineClient({"name": "InnerProductManipulation", "f": config.f, "parameters": {"tau": 2.0}})
    started = time.perf_counter()
    for _ in range(config.steps):
        model = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(model)
            client.compute_gradients()
        rows = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(rows + attacker.apply_attack(rows))
    return time.perf_counter() - started, server.compute_test_accuracy()


def compare(contenders: dict[str, Callable[[int], tuple[float, float]]], steps: int, seeds: Sequence[int]) -> dict:
    """Return each one's steps a second and its accuracy, after a turn to warm up."""
    results = {name: [] for name in contenders}
    for seed in (seeds[0], *seeds):
        for name, contender in contenders.items():
            results[name].append(contender(seed))
    figures = {}
    for name, (_, *runs) in results.items():
        accuracies = [100 * accuracy for _, accuracy in runs]
        spread = f"{statistics.fmean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}"
        figures[name] = steps / statistics.median(seconds for seconds, _ in runs), spread
    return figures


def against_byzfl(title: str, job: dict, least: float | None) -> int:
    data = fashion_mnist()
    tensors = [TensorDataset(*part.batch(torch.arange(len(part)).numpy())) for part in (data.train, data.test)]
    plans = {seed: prepare(load_config(job | {"seed": seed})) for seed in SEEDS}
    contenders = {
        "ByzFL, given ready tensors": lambda seed: theirs(plans[seed], *tensors),
        "quorumsgd": lambda seed: timed(job | {"seed": seed, "batched": False}),
        "quorumsgd, batched": lambda seed: timed(job | {"seed": seed}),
    }
    figures = compare(contenders, job["steps"], SEEDS)
    table = Table(title, "steps a second", "over ByzFL's", "test accuracy, %")
    for name, (speed, accuracy) in figures.items():
        ratio = speed / figures["ByzFL, given ready tensors"][0]
        table.row(name, f"{speed:.1f}", table.against(ratio, least if "batched" in name else None, True, 1), accuracy)
    return table.missed


def against_bare_loop() -> int:
    job = MEDIAN | {"attack": "sign_flip"}
    plans = {seed: prepare(load_config(job | {"seed": seed})) for seed in MORE_SEEDS}
    contenders = {
        "bare loop, given ready tensors": lambda seed: bare_loop(plans[seed], ready_tensors=True),
        "bare loop": lambda seed: bare_loop(plans[seed], ready_tensors=False),
        "quorumsgd, batched": lambda seed: timed(job | {"seed": seed}),
    }
    figures = compare(contenders, job["steps"], MORE_SEEDS)
    table = Table("the standard test", "ms a step", "over the bare loop's", "test accuracy, %")
    for name, (speed, accuracy) in figures.items():
        ratio = table.against(figures["bare loop"][0] / speed, 2.5 if "batched" in name else None)
        table.row(name, f"{1e3 / speed:.2f}", ratio, accuracy)
    return table.missed


def main() -> int:
    torch.set_num_threads(1)
    missed = against_bare_loop() + against_byzfl("the standard test", MEDIAN | IPM, 5)
    return missed + against_byzfl("a wider model", WIDER | IPM, None)


if __name__ == "__main__":
    raise SystemExit(main())
