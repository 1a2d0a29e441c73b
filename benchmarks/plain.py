"""What a user would write without quorumsgd: the baselines of `benchmarks.interfaces`.

`python -m benchmarks.plain NAME ARGUMENTS` runs a script. Each imports only what it needs, since that is timed too.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

BATCH, LABEL = 32, "crop"


def mlp(widths: list[int]):
    """Its weights have the names of the built-in `mlp`'s."""
    from torch import nn

    layers = [nn.Flatten()]
    for pair in pairwise(widths):
        layers += [nn.Linear(*pair), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def train(model, inputs, labels, workers: int, steps: int) -> None:
    """A step adds up the gradients of one batch for each worker."""
    import torch

    optimizer = torch.optim.SGD(model.parameters(), 0.1 / workers, momentum=0.9, dampening=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(workers):
            drawn = torch.randint(len(inputs), (BATCH,))
            torch.nn.functional.cross_entropy(model(inputs[drawn]), labels[drawn]).backward()
        optimizer.step()


def load(run: str | Path):
    """Return a run's model and its preprocessing."""
    from safetensors.torch import load_file

    weights = load_file(Path(run, "model.safetensors"))
    shapes = [weights[name].shape for name in sorted(weights) if name.endswith("weight")]
    model = mlp([shapes[0][1], *(shape[0] for shape in shapes)])
    model.load_state_dict(weights)
    return model.requires_grad_(False), json.loads(Path(run, "summary.json").read_text())["preprocessing"]


def chances(model, notes: dict, frame):
    """Return the probabilities of the classes, for each row of a DataFrame."""
    import numpy
    import torch

    columns = []
    for name in notes["features"]:
        known = notes["categories"].get(name)
        columns += [frame[name] == value for value in known] if known else [frame[name]]
    inputs = torch.tensor((numpy.column_stack(columns) - notes["mean"]) / notes["std"]).float()
    return model(inputs).softmax(dim=1).numpy()


def help_script() -> None:
    import argparse

    argparse.ArgumentParser().print_help()


def torch_script() -> None:
    import torch  # noqa: F401


def check_script(table: str):
    import pandas
    import torch

    frame = pandas.read_csv(table)
    labels = torch.tensor(frame.pop(LABEL).factorize()[0])
    inputs = torch.tensor(pandas.get_dummies(frame).to_numpy("float32"))
    return (inputs - inputs.mean(dim=0)) / inputs.std(dim=0), labels


def run_script(table: str, out: str, workers: str, steps: str, *hidden: str) -> None:
    import torch

    torch.set_num_threads(1)
    inputs, labels = check_script(table)
    model, held_out = mlp([inputs.shape[1], *map(int, hidden), int(labels.max()) + 1]), len(inputs) // 5
    train(model, inputs[held_out:], labels[held_out:], int(workers), int(steps))
    with torch.no_grad():
        print((model(inputs[:held_out]).argmax(dim=1) == labels[:held_out]).float().mean())
    torch.save(model.state_dict(), out)


def evaluate_script(run: str, table: str) -> None:
    import numpy
    import pandas

    (model, notes), frame = load(run), pandas.read_csv(table)[::5]
    print((numpy.array(notes["classes"])[chances(model, notes, frame).argmax(axis=1)] == frame[LABEL]).mean())


def predict_script(run: str, table: str, out: str) -> None:
    import numpy
    import pandas

    model, notes = load(run)
    probabilities = chances(model, notes, pandas.read_csv(table))
    pandas.DataFrame(probabilities, numpy.array(notes["classes"])[probabilities.argmax(axis=1)]).to_csv(out)


def export_script(run: str, out: str) -> None:
    from safetensors.torch import load_file, save_file

    save_file(load_file(Path(run, "model.safetensors")), out)


def report_script(run: str, out: str) -> None:
    """It draws the loss, the accuracy and the step's time."""
    import pandas
    from matplotlib.figure import Figure

    metrics = pandas.read_json(Path(run, "metrics.jsonl"), lines=True).set_index("step")
    for column in ("loss", "accuracy", "seconds"):
        figure = Figure()
        figure.subplots().plot(metrics[column].dropna())
        figure.savefig(out, format="svg")


def status_script(run: str) -> None:
    print(json.loads(Path(run, "summary.json").read_text()))


if __name__ == "__main__":
    globals()[f"{sys.argv[1]}_script"](*sys.argv[2:])
