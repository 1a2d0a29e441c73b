"""Deploying a job again that began with an earlier release's defaults."""

import json

import pytest

from quorumsgd.config.load import load_config
from quorumsgd.config.schema import FORMAT
from quorumsgd.deploy.job import as_deployed_before, deployed


@pytest.mark.parametrize(
    ("name", "content"),
    [("config.yaml", {"format": 1}), ("deploy/job.json", {"format": 1, "kind": "ssh", "config": {"format": 1}})],
)
def test_every_process_gets_the_defaults_that_the_run_began_with(name, content, tmp_path):
    job = load_config({"workers": 3})
    assert deployed(as_deployed_before(job, tmp_path), None)["format"] == FORMAT > 1
    (tmp_path / "deploy").mkdir()
    (tmp_path / name).write_text(json.dumps(content))
    assert deployed(as_deployed_before(job, tmp_path), None)["format"] == 1
