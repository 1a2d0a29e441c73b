"""On a torch that has dropped `torch.distributed.rpc`, or one of the private names that the agent needs."""

import sys

import pytest
import torch
from torch.distributed import rpc

from quorumsgd.config.load import load_config
from quorumsgd.errors import InputError
from quorumsgd.plan.transport import with_usable_transport
from tests.commands import summary
from tests.runs.jobs import start_server, start_workers, undisturbed

JOB = {"workers": 2, "steps": 2}


def remove_rpc():
    sys.modules["torch.distributed.rpc"] = None


def test_this_torch_keeps_rpc_as_the_default():
    assert with_usable_transport(load_config()).transport == "rpc"


def test_a_missing_private_name_changes_the_default_and_refuses_an_explicit_rpc(monkeypatch):
    monkeypatch.delattr(rpc.api, "_init_rpc_states")
    assert with_usable_transport(load_config()).transport == "grpc"
    assert with_usable_transport(load_config({"transport": "inprocess"})).transport == "inprocess"
    with pytest.raises(InputError, match=r"lacks torch.distributed.rpc.api._init_rpc_states.\n.*transport=grpc"):
        with_usable_transport(load_config({"transport": "rpc"}))


def test_a_torch_built_without_distributed_gets_grpc(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    assert with_usable_transport(load_config()).transport == "grpc"


def test_a_default_run_goes_over_grpc_and_says_so(commands, tmp_path):
    output = commands.start("run", commands.config(**JOB), "--out", "out", prelude=remove_rpc).succeeds().output
    assert output.count("so the transport is grpc") == 1 and "2 workers (grpc)" in output
    assert summary(tmp_path / "out")["model_sha256"] == undisturbed(JOB)


def test_keys_makes_the_certificates_that_a_default_cluster_then_needs(commands, tmp_path):
    commands.config(**JOB, keys="keys", cluster={"master": commands.addresses(1)[0]})
    commands.start("keys", "job.yaml", prelude=remove_rpc).succeeds()
    assert {path.suffix for path in (tmp_path / "keys").iterdir()} == {".pem"}
    for command in (start_server(commands, prelude=remove_rpc), *start_workers(commands, [0, 1], prelude=remove_rpc)):
        assert "so the transport is grpc" in command.succeeds().output
