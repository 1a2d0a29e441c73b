"""One registry for each kind of plug-in. A built-in plug-in is found by having a file in its kind's package."""

from quorumsgd.registry.entry import Entry
from quorumsgd.registry.table import Registry, normalise

__all__ = ["Entry", "Registry", "normalise"]

RULES = Registry(
    "rule",
    "quorumsgd.aggregators",
    supplied=("rows", "f", "generator"),
    offered=("state", "ranks", "step", "layers", "parameters", "loss_after"),
)
ATTACKS = Registry(
    "attack",
    "quorumsgd.attacks",
    supplied=("gradient", "honest", "generator", "step", "rank"),
    offered=("state", "layers", "parameters", "defence", "attackers", "inputs", "targets"),
)
MODELS = Registry("model", "quorumsgd.models", supplied=("input_shape", "classes", "data_set"), takes_objects=True)
LOSSES = Registry("loss", "quorumsgd.models", supplied=("outputs", "targets"), takes_objects=True)
DATASETS = Registry(
    "data set", "quorumsgd.data", supplied=("rank", "regression", "pretrained_facts"), takes_objects=True
)
SPLITS = Registry("split", "quorumsgd.data", supplied=("count", "labels", "workers", "rng"))
METHODS = Registry("method", "quorumsgd.methods", "quorumsgd.methods.gan")
CODECS = Registry("codec", "quorumsgd.link.codecs")
SCHEDULES = Registry("schedule", "quorumsgd.compute", supplied=("done", "total", "optimizer"))
METRICS = Registry("metric", "quorumsgd.compute", supplied=("outputs", "targets", "scoring"), takes_objects=True)
CALLBACKS = Registry("callback", "quorumsgd.record.mlflow", supplied=("folder", "config"), takes_objects=True)
SERVER_ATTACKS = Registry("server attack", "quorumsgd.attacks.server_attacks", supplied=("model", "generator"))

REGISTRIES = {
    "rules": RULES,
    "attacks": ATTACKS,
    "models": MODELS,
    "datasets": DATASETS,
    "methods": METHODS,
    "codecs": CODECS,
    "losses": LOSSES,
    "splits": SPLITS,
    "schedules": SCHEDULES,
    "metrics": METRICS,
    "callbacks": CALLBACKS,
    "server-attacks": SERVER_ATTACKS,
}

# The config keys that name one plug-in.
REGISTRY_OF_KEY = {
    "attack": ATTACKS,
    "method": METHODS,
    "compress": CODECS,
    "model": MODELS,
    "loss": LOSSES,
    "data": DATASETS,
    "split": SPLITS,
    "schedule": SCHEDULES,
    "server_attack": SERVER_ATTACKS,
}
