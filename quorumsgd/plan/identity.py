"""What makes two configs the same job, in a form that does not depend on where a host keeps its files."""

import hashlib
import json
import os
from typing import Any

from blake3 import blake3

from quorumsgd.config.load import config_data
from quorumsgd.config.schema import SHARED, Config, keys_that_are
from quorumsgd.data.fingerprint import FROZEN, UNSAVED, digest_of
from quorumsgd.hardware.devices import torch_threads
from quorumsgd.hardware.gpus import counting_safely
from quorumsgd.messages import Tensors
from quorumsgd.plan.plan import Plan
from quorumsgd.registry.table import GIVEN

CLASS_PRIOR = "the class prior, which follows from the keys rule, f and attack,"  # as errors name it


def portable(value: Any) -> Any:
    """Drop what may differ between hosts from a config's value: where the data lies, which `contents` covers."""
    if isinstance(value, dict):
        kept = {
            key: portable(item)
            for key, item in sorted(value.items())
            if key not in ("root", "path", "test", "download", "verify")
        }
        return kept["name"] if kept.keys() == {"name"} else kept
    if isinstance(value, list):
        return [portable(item) for item in value]
    if isinstance(value, str) and value.startswith(GIVEN):
        return value.partition("#")[0]
    return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def audit_kind(config: Config) -> str:
    """It decides who keeps the momenta. How much is audited, and how strictly, is the server's own affair."""
    if config.pools_shards:
        return "auto" if config.audits else "auto, with f=0"
    if config.votes:
        return "off, with a vote"
    return "on" if config.audits else "off"


def contents(plan: Plan) -> dict[str, str]:
    """Fingerprint what the config only names: the model's layout, its frozen weights and the data."""
    layout = [(name, *p.shape, p.requires_grad) for name, p in plan.learner.model.named_parameters()]
    layout_hash = hashlib.sha256(repr((layout, plan.learner.dtype)).encode()).hexdigest()[:12]
    frozen, unsaved = plan.learner.frozen(), plan.learner.unsaved_buffers()
    facts = {}
    if frozen:
        facts[FROZEN] = digest_of(frozen)
    if unsaved:
        facts[UNSAVED] = _outline_of(unsaved)
    facts["parameters"] = f"{plan.learner.size:,} in the layout {layout_hash}"
    return facts | plan.data.fingerprints()


def own_contents(plan: Plan) -> dict[str, str]:
    """Check every worker's shard, and fingerprint those that are private. All of them must be on this host."""
    is_private, digests = plan.data.train is None and not plan.data.is_stream, {}
    with torch_threads(1), counting_safely():
        for rank in range(plan.config.workers):
            samples = plan.shard(rank).samples
            if is_private:
                digests[f"the data of worker {rank}"] = samples.digest()
    return digests


def _outline_of(tensors: Tensors) -> str:
    """Each host computes such buffers for itself, and may round otherwise. So only rough sums are compared."""
    parts = [tensor.double().clamp(*bounds) for tensor in tensors.values() for bounds in ((0, None), (None, 0))]
    sums = [f"{part.nan_to_num(0, 0, 0).sum():.3g}" for part in parts]
    return f"{len(tensors)} with the hash {blake3(repr(sums).encode()).hexdigest()[:12]}"


def _class_prior(plan: Plan) -> str:
    prior = plan.data.class_prior
    if prior is None:
        return "off"
    rounded = [f"{number:.4g}" for number in (*prior.shares, prior.apart)]
    return f"on with the hash {blake3(repr(rounded).encode()).hexdigest()[:12]}"


def identity(plan: Plan) -> dict[str, str]:
    config = config_data(plan.config)
    keys = keys_that_are(SHARED) + ["optimizer", "clip_grad_norm"] * plan.method.workers_optimize
    if plan.has_free_sites:
        keys = [key for key in keys if key not in ("workers", "batch")]
    shared = {key: text_of(portable(config[key])) for key in keys}
    return shared | {"audit": audit_kind(plan.config), CLASS_PRIOR: _class_prior(plan)} | contents(plan)


def identity_among_servers(plan: Plan) -> dict[str, str]:
    """Each replica or shard applies the rule and steps the optimizer itself, so these must be equal too."""
    config = config_data(plan.config)
    keys = ["rule", "optimizer", "clip_grad_norm", "schedule", "workers"]
    if not plan.config.schedule.is_named("constant"):
        keys.append("steps")
    return {key: text_of(portable(config[key])) for key in keys}
