from tests.commands import reach
from tests.runs.jobs import ENDLESS, scrape


def test_the_server_serves_its_metrics(commands, tmp_path):
    (address,) = commands.addresses(1)
    config = commands.config(workers=4, f=1, attack="nan", steps=ENDLESS, eval_every=5, prometheus=address)
    commands.start("run", config, "--out", "out")
    reach(tmp_path / "out", 20)
    values = scrape(address)
    assert values["quorumsgd_step", None] >= 20 and 0 < values["quorumsgd_accuracy", None] <= 1
    assert values["quorumsgd_worker_rejected_total", "0"] >= 20 and values["quorumsgd_worker_rejected_total", "1"] == 0
    second = commands.start("run", config, "--out", "other")
    assert second.wait() == 2 and "prometheus: cannot listen" in second.output
