"""Hand-started clusters on loopback, and the model that a job should end with."""

from contextlib import closing
from http.client import HTTPConnection

from quorumsgd import run
from tests.commands import metrics, until

ENDLESS = 10**6


def cluster(commands, **keys):
    servers = commands.addresses(keys.get("servers", 1))
    keys["cluster"] = {"workers": commands.addresses(keys["workers"]), "servers": servers}
    commands.config(**keys)
    return keys


def start_workers(commands, ranks, *arguments, **options):
    return [commands.start("worker", "job.yaml", "--rank", rank, *arguments, **options) for rank in ranks]


def start_server(commands, *arguments, rank=0, **options):
    return commands.start("server", "job.yaml", "--rank", rank, "--out", "out", *arguments, **options)


def undisturbed(job, **changes):
    return run(job | {"transport": "inprocess"} | changes)["model_sha256"]


def replies_become(out, count):
    seen = len(metrics(out))
    until(lambda: any(record["replies"] == count for record in metrics(out)[seen:]))


def scrape(address):
    from prometheus_client.parser import text_string_to_metric_families

    with closing(HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(sample.name, sample.labels.get("rank")): sample.value for each in families for sample in each.samples}
