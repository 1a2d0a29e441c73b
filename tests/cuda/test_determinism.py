"""`deterministic` beside a user's own precision and beside operators that CUDA cannot repeat, and pinned memory."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from quorumsgd import run
from quorumsgd.hardware.fp32_precision import fp32_precision_kept
from quorumsgd.hardware.gpus import torch_settings
from quorumsgd.models.losses import cross_entropy, nll
from quorumsgd.ps.state import ServerState

JOB = {"workers": 3, "f": 1, "steps": 2, "transport": "inprocess", "device": "cuda"}
OWNERS = {"all": torch.backends, "matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}


@pytest.fixture
def own_precision():
    with fp32_precision_kept():
        yield
        torch.backends.fp32_precision = "none"


def precisions():
    return OWNERS["matmul"].fp32_precision, OWNERS["conv"].fp32_precision


@pytest.mark.parametrize("keys", [{"deterministic": True}, {"audit": 1}])
@pytest.mark.parametrize(("owner", "value"), [("all", "tf32"), ("all", "ieee"), ("matmul", "tf32"), ("conv", "ieee")])
def test_a_models_own_precision_gives_way_while_the_run_lasts(own_precision, owner, value, keys):
    seen = set()

    def model():
        OWNERS[owner].fp32_precision = value
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    def spy(outputs, targets):
        if outputs.is_cuda:
            seen.add((*precisions(), torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
        return functional.cross_entropy(outputs, targets)

    model()
    before = precisions()
    assert run(JOB | keys | {"model": model, "loss": spy})["status"] == "finished"
    assert seen == {("ieee", "ieee", False, False)} and precisions() == before


def test_a_precision_that_was_set_the_older_way_comes_back(own_precision):
    torch.set_float32_matmul_precision("medium")
    with torch_settings(deterministic=False, allows_tf32=False):
        assert torch.get_float32_matmul_precision() == "highest"
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("medium", True)


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (2, 3, 4, 2, 2)])
def test_a_loss_with_a_label_for_each_pixel_is_deterministic(shape):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator).log_softmax(1)
    labels = torch.randint(3, (2, *shape[2:]), generator=generator)
    labels[0, 0] = -100
    weight = [1.0, 2.0, 0.5]
    expected = (
        functional.cross_entropy(logits, labels, torch.tensor(weight), label_smoothing=0.1),
        functional.nll_loss(logits, labels),
    )
    logits, labels = logits.cuda(), labels.cuda()
    with torch_settings(deterministic=True, allows_tf32=False):
        with pytest.raises(RuntimeError, match="deterministic"):
            functional.cross_entropy(logits, labels)
        got = cross_entropy(logits, labels, 0.1, weight).cpu(), nll(logits, labels).cpu()
    torch.testing.assert_close(got, expected)


def test_segmentation_trains_and_is_scored_under_deterministic(tmp_path):
    images = np.random.default_rng(0).normal(size=(60, 2, 4, 4)).astype("float32")
    masks = images.argmax(axis=1)
    np.savez(tmp_path / "masks.npz", x_train=images[:48], y_train=masks[:48], x_test=images[48:], y_test=masks[48:])
    keys = {"data": {"name": "npz", "path": str(tmp_path / "masks.npz")}, "model": lambda: nn.Conv2d(2, 2, 1)}
    job = JOB | keys | {"f": 0, "batch": 4, "steps": 5}
    expected = run(job | {"device": "cpu"})["test_loss"]
    assert run(job | {"deterministic": True})["test_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_pins_none_of_the_servers_state(monkeypatch):
    states, state_dict = [], ServerState.state_dict
    monkeypatch.setattr(ServerState, "state_dict", lambda self: states.append(state_dict(self)) or states[-1])
    run(JOB | {"optimizer": "adam"})
    assert states and all(tensor.is_cpu and not tensor.is_pinned() for state in states for tensor in state.values())
