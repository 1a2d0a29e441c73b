"""An ordinary Flower client that trains a linear classifier of digits. The first nodes lie."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits

NODES, LIARS = 9, 2
TEST_SAMPLES = 360

images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
images, labels = images[order] / 16, labels[order]

app = ClientApp()


def accuracy(weight, bias):
    guesses = (images[:TEST_SAMPLES] @ weight + bias).argmax(axis=1)
    return float(np.mean(guesses == labels[:TEST_SAMPLES]))


def trained(weight, bias, inputs, targets):
    for _ in range(50):
        logits = inputs @ weight + bias
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        errors = (chances - np.eye(10)[targets]) / len(targets)
        weight, bias = weight - inputs.T @ errors, bias - errors.sum(axis=0)
    return [weight, bias]


@app.train()
def train(message: Message, context: Context) -> Message:
    node = int(context.node_config["partition-id"])
    own = slice(TEST_SAMPLES + node, None, NODES)
    sent = message.content["arrays"].to_numpy_ndarrays()
    arrays, count = trained(*sent, images[own], labels[own]), len(labels[own])
    if node < LIARS:  # they reverse their update, and claim ten times their samples
        arrays, count = [2 * before - after for before, after in zip(sent, arrays, strict=True)], 10 * count
    content = RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": count})})
    return Message(content, reply_to=message)
