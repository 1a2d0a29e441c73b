"""One experiment in the simulator and in ByzFL, taking turns on one thread.

First run: pip install seaborn && pip install --no-deps byzfl==0.0.11
"""

import gzip
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split
from torchvision import datasets, transforms

from benchmarks.table import Table
from quorumsgd import run
from quorumsgd.data.idx import FASHION, fashion_mnist

STEPS, HONEST, F, SEEDS = 200, 12, 3, (1, 2, 3)
OURS = {"data": "fashion_mnist", "model": {"name": "mlp", "hidden": 100}, "workers": HONEST + F, "f": F, "steps": STEPS}
OURS |= {"rule": "trimmed_mean", "attack": {"name": "ipm", "epsilon": 2}, "transport": "inprocess", "device": "cpu"}


def ours(seed: int, batched: bool) -> tuple[float, float]:
    summary = run(OURS | {"seed": seed, "batched": batched, "eval_every": 0, "checkpoint_every": 0})
    return summary["seconds"], summary["accuracy"]


def theirs(seed: int, train: Dataset, test: Dataset) -> tuple[float, float]:
    import byzfl

    torch.manual_seed(seed)
    common = {"model_name": "fc_mnist", "device": "cpu", "optimizer_name": "SGD", "learning_rate": 0.1}
    common |= {"weight_decay": 0.0, "milestones": [], "learning_rate_decay": 1.0}
    own = {
        "loss_name": "NLLLoss",
        "LabelFlipping": False,
        "momentum": 0.9,
        "nb_labels": 10,
        "store_per_client_metrics": False,
    }
    shards = random_split(train, [len(train) // (HONEST + F)] * (HONEST + F))[F:]
    clients = [byzfl.Client(common | own | {"training_dataloader": DataLoader(s, 32, shuffle=True)}) for s in shards]
    rule = {"aggregator_info": {"name": "TrMean", "parameters": {"f": F}}, "pre_agg_list": []}
    server = byzfl.Server(common | rule | {"test_loader": DataLoader(test, 256), "validation_loader": None})
    attacker = byzfl.ByzantineClient({"name": "InnerProductManipulation", "f": F, "parameters": {"tau": 2.0}})
    started = time.perf_counter()
    for _ in range(STEPS):
        model = server.get_dict_parameters()
        for client in clients:
            client.set_model_state(model)
            client.compute_gradients()
        rows = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(rows + attacker.apply_attack(rows))
    return time.perf_counter() - started, server.compute_test_accuracy()


def through_torchvision() -> list[Dataset]:
    """As ByzFL's own benchmark reads its data: an image at a time, through transforms."""
    with tempfile.TemporaryDirectory() as root:
        (raw := Path(root, "FashionMNIST/raw")).mkdir(parents=True)
        for path in FASHION.find(None, None):
            (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.2860,), (0.3530,))])
        return [datasets.FashionMNIST(root, train, transform) for train in (True, False)]


def main() -> int:
    torch.set_num_threads(1)
    data, images = fashion_mnist(), through_torchvision()
    tensors = [TensorDataset(*part.batch(torch.arange(len(part)).numpy())) for part in (data.train, data.test)]
    contenders = {
        "ByzFL": lambda seed: theirs(seed, *images),
        "ByzFL, given ready tensors": lambda seed: theirs(seed, *tensors),
        "quorumsgd, inprocess": lambda seed: ours(seed, False),
        "quorumsgd, batched": lambda seed: ours(seed, True),
    }
    results = {name: [] for name in contenders}
    for seed in SEEDS:
        for name, contender in contenders.items():
            results[name].append(contender(seed))
    table = Table("simulator", "steps a second", "over ByzFL's", "test accuracy, %")
    speeds = {name: STEPS / statistics.median(seconds for seconds, _ in runs) for name, runs in results.items()}
    for name, runs in results.items():
        accuracies = [100 * accuracy for _, accuracy in runs]
        ratio = table.against(speeds[name] / speeds["ByzFL"], 3 if "batched" in name else None, at_least=True, digits=1)
        table.row(
            name,
            f"{speeds[name]:.1f}",
            ratio,
            f"{statistics.fmean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}",
        )
    return table.missed


if __name__ == "__main__":
    raise SystemExit(main())
