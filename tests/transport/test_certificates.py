"""Who may dial a server under grpc, and whom a worker takes for its server."""

import shutil
import stat
import subprocess
from dataclasses import replace
from functools import partial

import grpc
import psutil
import pytest

from quorumsgd import Config
from quorumsgd.config.cluster import Peer
from quorumsgd.config.consistency import settle
from quorumsgd.deploy.keys import KeyOptions, renew, write_keys
from quorumsgd.errors import InputError
from quorumsgd.transport.certificates import read_certificate
from quorumsgd.transport.revocations import read_revocations
from tests.commands import events, reach, until
from tests.runs.jobs import ENDLESS, replies_become, start_server, start_workers

JOB = {"transport": "grpc", "workers": 4, "f": 1, "steps": ENDLESS, "keys": "keys", "deadline": 2}
KEYS = Config(**JOB).options(KeyOptions)


@pytest.fixture
def master(commands, tmp_path):
    (address,) = commands.addresses(1)
    commands.config(**JOB, cluster={"master": address})
    write_keys(tmp_path / "keys", KEYS)
    return address


def using(certificate):
    """Get past a process's check of its own file."""
    from quorumsgd.launch import cluster

    cluster.read_certificate = lambda *_: certificate


def test_each_site_gets_one_private_file_and_only_a_server_s_may_listen(commands, tmp_path):
    assert (
        "wrote server-0.pem, worker-0.pem, worker-1.pem"
        in commands.start("keys", commands.config(**JOB)).succeeds().output
    )
    files = {path.name: path for path in (tmp_path / "keys").iterdir()}
    assert sorted(files) == ["authority.pem", "server-0.pem", *(f"worker-{rank}.pem" for rank in range(4))]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.values()} == {0o600}
    assert {path.read_text().count("BEGIN PRIVATE KEY") for path in files.values()} == {1}
    assert read_certificate(tmp_path / "keys", "authority").key not in files["server-0.pem"].read_bytes()

    def openssl_accepts(name, purpose):
        command = ["openssl", "verify", "-x509_strict", "-purpose", purpose, "-CAfile", files["authority.pem"]]
        return not subprocess.run([*command, files[name]], capture_output=True).returncode

    purposes = [("server-0.pem", "sslserver"), ("worker-1.pem", "sslclient"), ("worker-1.pem", "sslserver")]
    assert [openssl_accepts(*each) for each in purposes] == [True, True, False]
    assert commands.start("keys", "job.yaml").wait() == 2
    assert "wrote worker-4.pem to" in commands.start("keys", "job.yaml", "--set", "workers=5").succeeds().output


def test_a_file_survives_mail_and_one_that_cannot_serve_is_refused_by_name(tmp_path):
    write_keys(tmp_path, KEYS)
    text, path, authority = (
        (tmp_path / "worker-1.pem").read_text(),
        tmp_path / "own",
        read_certificate(tmp_path, "authority"),
    )
    path.write_bytes(b"\xef\xbb\xbfYour file:\r\n\r\n" + text.replace("\n", "\r\n").encode())
    assert read_certificate(path, "worker-1").holder.name == "worker-1"
    for content, message in [
        (text[:-200], "is damaged"),
        (text.replace("format 1", "format 2"), "has format 2"),
        (replace(read_certificate(path, "worker-1"), key=authority.key).text, "is damaged"),
        ((tmp_path / "worker-2.pem").read_text(), "the certificate of worker-2, not of worker-1"),
        (authority.issue(Peer("worker", 1), days=-0.5).text, "expired on .* --renew worker-1"),
    ]:
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            read_certificate(path, "worker-1")


def test_a_later_release_s_revocations_are_not_called_damaged(tmp_path):
    assert read_revocations(tmp_path) == {}
    for text, message in [('{"format": 2}', "has format 2.* Upgrade"), ('{"format": 1}', "is damaged")]:
        (tmp_path / "revoked.json").write_text(text)
        with pytest.raises(InputError, match=message):
            read_revocations(tmp_path)


def test_no_stranger_gets_in_and_each_is_told_why(commands, master, tmp_path):
    out, authority = tmp_path / "out", read_certificate(tmp_path / "keys", "authority")
    write_keys(tmp_path / "other", KEYS)
    start_server(commands)
    honest, *_ = start_workers(commands, [1, 2, 3])
    reach(out, 2)
    assert psutil.CONN_LISTEN not in [each.status for each in psutil.Process(honest.pid).net_connections()]
    expired = partial(using, authority.issue(Peer("worker", 0), days=-0.5))
    for arguments, prelude, message in [
        (["keys=null"], None, "needs a certificate"),
        (["keys=other", "patience=2"], None, "its certificate is another job's"),
        (["patience=60"], expired, "its certificate expired on"),
        (["seed=2"], None, "seed is 2 on worker 0, but 1 on server 0"),
    ]:
        (stranger,) = start_workers(commands, [0], *(f"--set={each}" for each in arguments), prelude=prelude)
        assert stranger.wait() in (1, 2) and message in stranger.output
    # These trust the server, and so leave the refusal to it.
    foreign = read_certificate(tmp_path / "other", "worker-0")
    for own in ((), (foreign.key, foreign.own)):
        tls = grpc.ssl_channel_credentials(authority.own, *own)
        options = [("grpc.ssl_target_name_override", "server-0"), ("grpc.enable_http_proxy", 0)]
        with (
            grpc.secure_channel(master, tls, options) as channel,
            pytest.raises(grpc.RpcError, match="failed to connect"),
        ):
            next(channel.stream_stream("/quorumsgd.Server/Attend")(iter([b"{}"])))
    assert not events(out, "joined", 0)


def test_a_worker_that_poses_as_the_server_is_refused(commands, master, tmp_path):
    start_server(commands, prelude=partial(using, read_certificate(tmp_path / "keys", "worker-3")))
    (worker,) = start_workers(commands, [0])
    until(lambda: "it holds a worker's certificate, and poses as a server" in worker.output)
    assert not events(tmp_path / "out", "joined")


def test_a_new_certificate_revokes_the_old_one_while_the_job_runs_and_after_a_resume(commands, master, tmp_path):
    out, vault = tmp_path / "out", shutil.copytree(tmp_path / "keys", tmp_path / "vault")
    old = shutil.copytree(tmp_path / "keys", tmp_path / "old")
    server, (first, second, *_) = start_server(commands), start_workers(commands, range(4))
    replies_become(out, 4)
    commands.start("keys", "job.yaml", "--renew", "worker-0").succeeds()  # beside the server's own file
    assert first.wait() == 2 and "its certificate is revoked" in first.output
    start_workers(commands, [0])
    replies_become(out, 4)
    start_workers(commands, [1], "--set", f"keys={renew(vault, KEYS, 'worker-1', 9)}")  # elsewhere
    assert second.wait() == 2 and "its certificate is revoked" in second.output
    server.kill()
    (tmp_path / "keys/revoked.json").unlink()
    start_server(commands, "--resume")
    for rank, thief in enumerate(start_workers(commands, [0, 1], "--set", f"keys={old}")):
        assert (
            thief.wait() == 2
            and "its certificate is revoked" in until(partial(events, out, "rejected", rank))[-1]["detail"]
        )


def test_a_second_process_of_one_rank_ends_the_first(commands, master, tmp_path):
    start_server(commands)
    first, *_ = start_workers(commands, range(3))
    reach(tmp_path / "out", 2)
    start_workers(commands, [0])
    assert first.wait() == 2 and "has taken its place" in first.output


@pytest.mark.parametrize("transport", ["grpc", "rpc", "inprocess"])
def test_min_f_defaults_to_f(transport):
    job = JOB | {"transport": transport}
    assert (settle(Config(**job)).min_f, settle(Config(**job, min_f=0)).min_f) == (1, 0)
