"""Small jobs under the default defence, in this process."""

import json
from functools import cache

from quorumsgd import run

JOB = {"workers": 5, "steps": 70, "batch": 8, "model": {"hidden": 8}, "transport": "inprocess", "eval_batch": 512}


@cache
def _clean_hash(keys):
    return run(JOB | json.loads(keys))["model_sha256"]


def clean_hash(**keys):
    """Of the run with f = 0, which nobody attacks and nobody audits."""
    return _clean_hash(json.dumps(keys, sort_keys=True))


def bans(summary):
    return {worker["rank"]: worker["banned"] for worker in summary["workers"] if worker["banned"] is not None}
