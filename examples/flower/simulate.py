"""Runs the two apps in Flower's simulation, on this machine alone: python examples/flower/simulate.py"""

import os
import tempfile
from pathlib import Path

PRIVATE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it makes the loopback address Ray's own
}


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs, even with no statistics.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PRIVATE, HOME=home)

        import client  # only now, since Flower and Ray read the environment as they load
        import server
        from flwr.simulation import run_simulation

        ray = {"address": "local", "num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 * 2**20}
        backend = {"init_args": ray, "client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server.app, client.app, client.NODES, backend_config=backend)


if __name__ == "__main__":
    main()
