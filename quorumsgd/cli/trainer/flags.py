"""The old flags, and the config that they stand for."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from quorumsgd.errors import InputError, shown, suggest

log = logging.getLogger("quorumsgd")

RULES = {"krum": "multi_krum"}  # the original's krum averages n - f - 2 rows
MODELS = {"resnet18": "resnet18_small", "inception": "inception_v3", "shufflenetv2": "shufflenet_v2_x1_0"}
NEAREST_MODELS = {
    "preactresnet18": "resnet18",
    "resnext29": "resnext50_32x4d",
    "mobilenet": "mobilenetv2",
    "dpn92": "densenet121",
    "shufflenetg2": "shufflenetv2",
    "senet18": "resnet18",
    "regnetx200": "regnet_x_400mf",
}
PREPARED_UNDER = {
    "cifar10noisy": "cifar10noisy",
    "mnistnoisy": "MNISTnoisy",
    "tinyimagenetnoisy": "augmented_tiny",
    "fmnistnoisy": "fmnistnoisy",
    "cifar100noisy": "cifar100noisy",
}
WARPED_SHARE = {"none": 1, "lv": 1, "half": 1 / 2, "onethird": 1 / 3, "train": 0}
SERVER_ATTACKS = ("random", "reverse", "drop")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trainer.py",
        description="One process of a job, with the flags of Garfield and Flag Aggregator. "
        "See docs/how-to/migration.md.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--master", required=True, help="the host of rank 0")
    for flag, default, meaning in (
        ("port", 29500, "where rank 0 takes announcements"),
        ("rank", 0, "servers come first, then workers"),
        ("dataset", "cifar10", "mnist, fmnist, cifar10, cifar100 or tinyimagenet"),
        ("batch", 128, "samples for each worker"),
        ("num_ps", 1, "servers"),
        ("num_workers", 1, "workers"),
        ("fw", 0, "Byzantine workers"),
        ("fps", 0, "Byzantine servers"),
        ("model", "convnet", "a model's name, or file.py:attribute"),
        ("loss", "nll", "nll or cross-entropy"),
        ("optimizer", "sgd", "sgd, adam, adamw, rmsprop or adagrad"),
        ("opt_args", '{"lr":"0.1"}', "the optimizer's arguments as JSON"),
        ("num_iter", 5000, "steps"),
        ("gar", "average", "the aggregation rule"),
        ("acc_freq", 100, "steps between printed accuracies"),
        ("lr_update_freq", 10, "epochs after which the rate is multiplied by 0.2"),
        ("attack", "random", "random, reverse, drop, lie or empire"),
        ("r_col", 1, "the dimension of flag's subspace"),
        ("augmenteddataset", "none", "the first fw workers train on this instead of attacking"),
        ("seed", 1001, "of every random stream"),
        ("savedir", "", "the start of the CSV file's path"),
    ):
        parser.add_argument(f"--{flag}", type=type(default), default=default, help=meaning)
    parser.add_argument("--lambda_", "--lambda", type=float, default=0, help="the strength of flag's pairwise terms")
    parser.add_argument("--augmentedfolder", choices=list(WARPED_SHARE), default="none", help="which faulty images")
    parser.add_argument("--bench", type=_truth, default=False, help="print a profile, step times and bandwidth")
    parser.add_argument("--log", type=_truth, default=False, help="print each step's loss")
    parser.add_argument("--data_root", help="the folder with the data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")
    return parser


def translate(flags: argparse.Namespace) -> dict[str, Any]:
    _check_counts(flags)
    if nearest := NEAREST_MODELS.get(flags.model):
        raise InputError(
            f"--model {flags.model} is not built in. The nearest is --model {nearest}.\n"
            "To use your own, put it in a file and pass --model path/to/file.py:function."
        )
    rule = {"name": RULES.get(flags.gar, flags.gar)}
    if flags.gar == "flag":
        rule |= {"r": flags.r_col, "lambda": flags.lambda_, "iterations": 1}
    return {
        "cluster": {"master": f"{flags.master}:{flags.port}"},
        "deadline": 120,
        "patience": 300,
        "seed": flags.seed,
        "steps": flags.num_iter,
        "workers": flags.num_workers,
        "f": flags.fw,
        "servers": flags.num_ps,
        "f_servers": flags.fps,
        "rule": rule,
        "audit": False,
        "attack": _attack(flags),
        "server_attack": flags.attack if flags.fps else "none",
        "model": MODELS.get(flags.model, flags.model),
        "loss": "cross_entropy" if flags.loss == "nll" else flags.loss,  # the same on log-probabilities
        "data": {"name": flags.dataset.removesuffix("noisy")} | ({"root": flags.data_root} if flags.data_root else {}),
        "batch": flags.batch,
        "worker_momentum": 0,
        "optimizer": {**_optimizer_arguments(flags.opt_args), "name": flags.optimizer},
        "eval_every": 0,
        "checkpoint_every": 0,
    }


def csv_path(flags: argparse.Namespace, lr: float) -> Path:
    parts = [flags.gar, flags.num_workers, flags.fw, flags.attack, flags.model, flags.dataset, flags.augmenteddataset]
    parts += [flags.augmentedfolder, flags.batch, float(lr), flags.r_col, flags.lambda_, flags.seed]
    return Path(flags.savedir + "_".join(str(part).replace("/", "-") for part in parts) + ".csv").expanduser()


def _check_counts(flags: argparse.Namespace) -> None:
    for faulty, total in (("fw", "num_workers"), ("fps", "num_ps")):
        f, n = getattr(flags, faulty), getattr(flags, total)
        if not 0 <= 2 * f < n:
            raise InputError(
                f"--{faulty} is {f} and --{total} is {n}, and it needs 0 <= 2 {faulty} < {total}. Mend one."
            )
    if not 0 <= flags.rank < (ranks := flags.num_ps + flags.num_workers):
        raise InputError(f"--rank is {flags.rank}, but there are {ranks} processes. Give a rank from 0 to {ranks - 1}.")
    if flags.fps and flags.attack not in SERVER_ATTACKS:
        raise InputError(f"servers cannot attack with {flags.attack}. {suggest('', SERVER_ATTACKS)}")
    if flags.lr_update_freq < 0 or flags.acc_freq < 0:
        raise InputError("--lr_update_freq and --acc_freq cannot be negative. Use 0 for never.")


def _attack(flags: argparse.Namespace) -> Any:
    if flags.augmenteddataset not in ("none", *PREPARED_UNDER):
        raise InputError(
            f"--augmenteddataset is {shown(flags.augmenteddataset)}. {suggest(flags.augmenteddataset, PREPARED_UNDER)}"
        )
    if not flags.fw:
        return "none"
    if flags.augmenteddataset == "none":
        return flags.attack
    folder = (
        Path(flags.data_root or "~/data").expanduser() / PREPARED_UNDER[flags.augmenteddataset] / flags.augmentedfolder
    )
    if folder.is_dir():
        return {"name": "lotka_volterra", "folder": folder}
    share = WARPED_SHARE[flags.augmentedfolder]
    log.warning(f"there is no folder {folder}, so each faulty worker warps {share:.0%} of its own images.")
    return {"name": "lotka_volterra", "share": share}


def _optimizer_arguments(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(
            f"""--opt_args is {shown(text)}. Give JSON in single quotes, as in '{{"lr":"0.1"}}'."""
        ) from None


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no", ""):
        raise argparse.ArgumentTypeError("should be True or False")
    return text.lower() in ("true", "1", "yes")
