"""The survey between real processes, each of which has only its own file."""

import json
import os
from functools import partial

import pytest

from quorumsgd import run
from quorumsgd.launch import survey_desk
from quorumsgd.plan.survey import Survey
from tests.commands import summary, until
from tests.runs.jobs import start_server, start_workers
from tests.survey.tables import job_on, some_sites


def configure(commands, frames, transport, addresses, **keys):
    """Return the job as one host would run it."""
    job, folder = job_on(commands.folder, frames) | keys, commands.folder
    places = {"master": commands.addresses(1)[0]}
    if addresses == "listed":
        places = {"servers": commands.addresses(keys.get("shards", 1)), "workers": commands.addresses(len(frames))}
    hosted = {"data": {"name": "csv", "path": "site-{rank}.csv"}, "transport": transport, "keys": "../keys"}
    for host in ("server", *range(len(frames))):
        (folder / str(host)).mkdir()
        commands.config(f"{host}/job.yaml", **job | hosted, cluster=places)
        if host != "server":
            frames[host].to_csv(folder / f"{host}/site-{host}.csv", index=False)
    commands.start("keys", "server/job.yaml").succeeds()
    return job


def at(host, then=None):
    os.chdir(str(host))
    if then:
        then()


def start_site(commands, rank, then=None):
    return start_workers(commands, [rank], prelude=partial(at, rank, then))[0]


@pytest.mark.parametrize(("transport", "addresses"), [("rpc", "listed"), ("grpc", "listed")])
def test_a_server_without_samples_gets_the_model_of_one_host(commands, tmp_path, transport, addresses):
    frames = some_sites((120, 60, 30))
    frames = [frames[0][frames[0].label != "cracked"], frames[1][frames[1].label != "fine"], frames[2]]
    job = configure(commands, frames, transport, addresses, f=1, epochs=2, weigh_sites="size", quorum=3)
    sites = [start_site(commands, rank) for rank in range(3)]
    server = start_server(commands, prelude=partial(at, "server"))
    for command in (server, *sites):
        command.succeeds()
    assert "The class prior is on" in server.output
    ours, local = summary(tmp_path / "server/out"), run(job)
    assert all(ours[key] == local[key] for key in ("model_sha256", "steps", "preprocessing", "accuracy"))


@pytest.mark.parametrize(("transport", "addresses"), [("rpc", "listed"), ("grpc", "listed")])
def test_a_further_shard_learns_the_agreement_from_the_first(commands, tmp_path, transport, addresses):
    keys = {"shards": 2, "model": {"name": "mlp", "hidden": 200}}
    job = configure(commands, some_sites((120, 60, 30)), transport, addresses, f=1, epochs=1, quorum=3, **keys)
    sites = [start_site(commands, rank) for rank in range(3)]
    shards = [start_server(commands, rank=rank, prelude=partial(at, "server")) for rank in (1, 0)]
    for command in (*shards, *sites):
        command.succeeds()
    ours, local = summary(tmp_path / "server/out"), run(job | {"shards": 1})
    assert ours["defence"] == "voted" and ours["test_loss"] == pytest.approx(local["test_loss"], rel=1e-5)


def claim_nan():
    truth = Survey.summary
    Survey.summary = lambda *arguments: truth(*arguments).model_copy(update={"samples": float("nan")})


def give_no_last_call():
    survey_desk.LAST_CALL_SECONDS = 0


def test_a_void_summary_and_a_silent_site_hold_nothing_up_and_a_late_site_joins(commands, tmp_path):
    configure(commands, some_sites((60,) * 5), "grpc", "master", f=2, steps=10**6, deadline=1, rule="median")
    server = start_server(commands, prelude=partial(at, "server", give_no_last_call))
    start_site(commands, 0, claim_nan)
    until(lambda: "the summary of worker 0 is unfit at 'samples'" in server.output)
    for rank in (1, 2, 3):
        start_site(commands, rank)
    until(lambda: "agreed without workers 0, 4" in server.output)
    start_site(commands, 4)
    until(
        lambda: (tmp_path / "server/out/metrics.jsonl").exists() and (tmp_path / "server/out/metrics.jsonl").read_text()
    )
    assert json.loads((tmp_path / "server/out/agreement.json").read_text())["sites"] == [1, 2, 3]


def test_the_sites_are_told_why_they_cannot_agree(commands):
    frames = some_sites((20, 20))
    configure(commands, [frames[0], frames[1].drop(columns="hours")], "rpc", "master")
    sites = [start_site(commands, rank) for rank in range(2)]
    for command in (start_server(commands, prelude=partial(at, "server")), *sites):
        assert command.wait() == 2 and "worker 1 lacks the column 'hours'" in command.output
