"""Trains twice with the same nodes: with Flower's FedAvg, and with RobustStrategy in its place."""

import numpy as np
from client import LIARS, NODES, accuracy
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from quorumsgd.integrations.flower import RobustStrategy

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    sampling = {"min_train_nodes": NODES, "fraction_evaluate": 0.0}
    for strategy in (FedAvg(**sampling), RobustStrategy(f=LIARS, **sampling)):
        result = strategy.start(grid, ArrayRecord([np.zeros((64, 10)), np.zeros(10)]), num_rounds=3)
        print(f"{type(strategy).__name__}: accuracy {accuracy(*result.arrays.to_numpy_ndarrays()):.3f}")
