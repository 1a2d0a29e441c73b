"""Small jobs across method, link, audit, informed attack and servers, whose models are pinned in `pins.json`.

`python -m tests.pins.matrix` pins the jobs that have no pin yet. Only a change that is meant to alter a model may
remove its pin.
"""

import json
from contextlib import suppress
from itertools import product
from pathlib import Path

import llvmlite.binding
import torch

from quorumsgd import run
from quorumsgd.errors import InputError

PINS = Path(__file__).with_name("pins.json")
BASE = {"transport": "inprocess", "device": "cpu", "workers": 6, "steps": 5, "batch": 4, "checkpoint_every": 0}
CLASSIFIER = {"model": {"hidden": 4}, "eval_batch": 512}
GAN = {"model": {"name": "mlp_gan", "hidden": 4, "latent": 2}, "eval_batch": 512}

METHODS = {
    "sgd": CLASSIFIER,
    "local_sgd": CLASSIFIER | {"method": {"name": "local_sgd", "local_steps": 2, "fraction": 0.8}},
    "diloco": CLASSIFIER | {"method": {"name": "diloco", "local_steps": 2}},
    "sam": CLASSIFIER | {"method": "sam"},
    "sampa": CLASSIFIER | {"method": "sampa"},
    "sampa in pairs": CLASSIFIER | {"method": {"name": "sampa", "pairs": True}},
    "cd_grab": CLASSIFIER | {"method": "cd_grab"},
    "dp_fedavg": CLASSIFIER | {"method": {"name": "dp_fedavg", "fraction": 0.8, "secret": False}, "rule": "average"},
    "md_gan": GAN | {"method": {"name": "md_gan", "disc_steps": 1, "eval_samples": 8}},
    "fegan": GAN | {"method": {"name": "fegan", "local_steps": 1, "eval_samples": 8}},
}
LINKS = {"plain": {}, "bfloat16": {"wire": "bfloat16"}, "int4": {"compress": "int4"}}
AUDITS = {"unaudited": {}, "audited": {"audit": 5}}  # with a liar, only an audit of all replies bans at a known step
ATTACKS = {"clean": {"rule": "average"}, "optimal_ipm": {"f": 1, "rule": "centered_clipping", "attack": "optimal_ipm"}}
SERVERS = {"1 server": {}, "4 servers": {"servers": 4, "f_servers": 1, "server_attack": "reverse"}}
OTHERS = {
    "batched": CLASSIFIER | ATTACKS["optimal_ipm"] | {"batched": True},
    "top_k": CLASSIFIER | {"compress": {"name": "top_k", "share": 0.2}, "f": 1, "attack": {"name": "alie", "start": 3}},
    "swapped": GAN | {"method": {"name": "md_gan", "swap_every": 2, "eval_samples": 8}, "wire": "bfloat16"},
    "rejected": CLASSIFIER | {"f": 1, "attack": "wrong_shape", "compress": "int8"},
    "crashed": METHODS["local_sgd"] | {"f": 1, "attack": {"name": "crash", "start": 2}},
}


def jobs():
    found = {name: BASE | {"rule": "scaled_caf"} | keys for name, keys in OTHERS.items()}
    for method, link in product(METHODS, LINKS):
        found[f"{method}, {link}, default"] = BASE | METHODS[method] | LINKS[link]
    for names in product(METHODS, LINKS, AUDITS, ATTACKS, SERVERS):
        method, link, audit, attack, servers = names
        job = BASE | ATTACKS[attack] | METHODS[method] | LINKS[link] | AUDITS[audit] | SERVERS[servers]
        if audit == "audited" and method != "local_sgd":
            job["audit"] = 6
        if servers == "1 server" or method in ("sgd", "diloco"):
            found[", ".join(names)] = job
    return found


def machine():
    """Another torch or CPU may round otherwise."""
    return f"torch {torch.__version__} on {llvmlite.binding.get_host_cpu_name()}"


def outcome(job):
    summary = run(job)
    return {"model_sha256": summary["model_sha256"], "loss": summary["loss"]}


if __name__ == "__main__":
    stored = json.loads(PINS.read_text()) if PINS.exists() else {"machine": machine(), "jobs": {}}
    assert stored["machine"] == machine(), f"the pins are of {stored['machine']}"
    for name, job in jobs().items():
        with suppress(InputError):  # these parts do not combine
            stored["jobs"][name] = stored["jobs"].get(name) or outcome(job)
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(pin)}" for name, pin in stored["jobs"].items())
    PINS.write_text(f'{{"machine": {json.dumps(stored["machine"])}, "jobs": {{\n{lines}\n}}}}\n')
