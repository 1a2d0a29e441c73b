from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from tests.commands import reach
from tests.runs.jobs import ENDLESS


def test_the_server_serves_its_metrics(commands, tmp_path):
    (address,) = commands.addresses(1)
    config = commands.config(workers=4, f=1, attack="nan", steps=ENDLESS, eval_every=5, prometheus=address)
    commands.start("run", config, "--out", "out")
    reach(tmp_path / "out", 20)
    connection = HTTPConnection(address)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    values = {(sample.name, sample.labels.get("rank")): sample.value for each in families for sample in each.samples}
    assert values["quorumsgd_step", None] >= 20 and 0 < values["quorumsgd_accuracy", None] <= 1
    assert values["quorumsgd_worker_rejected_total", "0"] >= 20 and values["quorumsgd_worker_rejected_total", "1"] == 0
    second = commands.start("run", config, "--out", "other")
    assert second.wait() == 2 and "prometheus: cannot listen" in second.output
