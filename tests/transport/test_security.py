"""Real processes on loopback, with keys, and peers that do not play by the rules."""

import json
import socket
import stat

import numpy as np
import psutil
import pytest

from quorumsgd.transport import credentials, sockets
from tests.commands import events, pids, reach, summary, until
from tests.runs.jobs import ENDLESS, cluster, start_server, start_workers
from tests.transport import hostile


def listening_ports(pid):
    return [c.laddr.port for c in psutil.Process(pid).net_connections("tcp") if c.status == psutil.CONN_LISTEN]


def accepts(port, source="127.0.0.1"):
    with socket.socket() as probe:
        probe.settimeout(0.3)
        probe.bind((source, 0))
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_no_hostile_reply_is_used_or_unpickled(commands, tmp_path):
    cluster(commands, workers=3, f=1, min_f=0, rule="median", steps=30, keys="keys")
    commands.start("keys", "job.yaml").succeeds()
    start_workers(commands, [0], prelude=hostile.hostile_replies)
    start_workers(commands, [1, 2])
    start_server(commands).succeeds()
    rejected = events(tmp_path / "out", "rejected")
    assert [(event["worker"], event["step"]) for event in rejected] == [(0, step) for step in range(2, 12)]
    causes = [
        "not a message",
        "not JSON",
        "too deep",
        "oversized",
        "does not decrypt",
        "replay",
        "layout",
        "layout",
        "dtype",
        "absurd loss",
    ]
    assert [cause in event["detail"] for cause, event in zip(causes, rejected, strict=True)] == [True] * 10
    assert not (tmp_path / "unpickled").exists()
    assert [worker["replies"] for worker in summary(tmp_path / "out")["workers"]] == [20, 30, 30]


def test_the_server_has_no_port_and_a_workers_rpc_port_is_shut(commands, tmp_path):
    commands.start("run", commands.config(workers=2, steps=ENDLESS), "--out", "out")
    reach(tmp_path / "out", 1)
    running = pids(tmp_path / "out")
    assert listening_ports(running["server", 0]) == []
    assert sorted(map(accepts, listening_ports(running["worker", 0]))) == [False, True]  # RPC, and the fixed port


def test_the_gate_admits_only_the_named_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sockets.admit_only(listener, {"127.0.0.3"})
        assert [accepts(listener.getsockname()[1], source) for source in ("127.0.0.2", "127.0.0.3")] == [False, True]


def test_key_files_are_private_and_hold_only_their_owners_keys(commands, tmp_path):
    commands.start("keys", commands.config(workers=3, servers=2), "--out", "keys").succeeds()
    files = {path.stem: path for path in (tmp_path / "keys").iterdir()}
    rings = {name: json.loads(path.read_text())["keys"] for name, path in files.items()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.values()} == {0o600}
    assert rings["worker-1"] == {name: rings[name]["worker-1"] for name in ("server-0", "server-1")}
    assert len({key for ring in rings.values() for key in ring.values()}) == 2 * 3 + 1
    assert commands.start("keys", "job.yaml", "--out", "keys").wait() == 2


@pytest.mark.parametrize(
    ("arguments", "prelude", "difference", "status"),
    [
        (["--set", "model.hidden=9"], None, "model.hidden is 9", 2),
        (["--set", "seed=2"], None, "seed is 2 on worker 0, but 1 on server 0", 2),
        (["--set", "data={name: npz, path: other.npz}"], None, "training data is 16 samples", 2),
        (["--set", "keys=other", "--set", "patience=2"], None, "key differs", 1),
        (["--set", "keys=null", "--set", "patience=2"], None, "only one side has keys", 1),
        (["--set", "patience=2"], hostile.another_protocol, f"protocol version is {credentials.PROTOCOL + 1}", 1),
    ],
)
def test_a_worker_of_another_job_is_refused_with_the_difference(
    commands, tmp_path, arguments, prelude, difference, status
):
    cluster(commands, workers=3, f=1, min_f=0, steps=ENDLESS, keys="keys")
    np.savez(tmp_path / "other.npz", x=np.ones((20, 64)), y=np.arange(20) % 2)
    for folder in ("keys", "other"):
        commands.start("keys", "job.yaml", "--out", folder).succeeds()
    start_server(commands)
    start_workers(commands, [1, 2])
    (stranger,) = start_workers(commands, [0], *arguments, prelude=prelude)
    assert difference in until(lambda: events(tmp_path / "out", "rejected", 0))[0]["detail"]
    reach(tmp_path / "out", 5)
    assert stranger.wait() == status and "refused" in stranger.output
    assert not events(tmp_path / "out", "joined", 0)


def test_junk_at_the_fixed_port_does_not_keep_the_server_out(commands, tmp_path):
    host, port = cluster(commands, workers=1, steps=5)["cluster"]["workers"][0].split(":")
    (worker,) = start_workers(commands, [0])
    until(lambda: accepts(int(port)))
    callers = [socket.create_connection((host, int(port))) for _ in range(4)]
    for caller, junk in zip(
        callers, [b"", b"GET / HTTP/1.0\r\n\r\n", b"[" * 50_000 + b"\n", b"x" * 70_000], strict=True
    ):
        caller.sendall(junk)
    start_server(commands).succeeds()
    worker.succeeds()
    for caller in callers:
        caller.close()
