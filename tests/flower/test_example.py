import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.hosts import lone_host

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("flwr") and find_spec("ray")), reason="it needs flwr[simulation]")
def test_in_a_real_simulation_two_liars_ruin_fedavg_and_not_the_robust_strategy():
    with lone_host() as host, tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        command = ["ip", "netns", "exec", host, sys.executable, ROOT / "examples/flower/simulate.py"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": folder}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    accuracies = dict(re.findall(r"(\w+): accuracy ([\d.]+)", done.stdout))
    assert float(accuracies["FedAvg"]) < 0.2
    assert float(accuracies["RobustStrategy"]) > 0.9
    assert done.stderr.count("guarded combined 9 of 9 nodes") == 3
