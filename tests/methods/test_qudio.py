import numpy as np
import pytest
import torch

from quorumsgd import QuorumError, run
from quorumsgd.models.qudio import qudio

INPUT = torch.arange(1.0, 65, dtype=torch.float64)[None]
JOB = {"model": "qudio", "loss": "qudio", "data": "two_digits", "method": "local_sgd", "workers": 4, "batch": 16}
JOB |= {"optimizer": {"lr": 0.2, "momentum": 0.9}, "steps": 30, "transport": "inprocess"}


def circuit(angles=None, inputs=INPUT, **options):
    model = qudio(inputs.shape[1:], 2, **options).double()
    model.angles.data.view(-1)[:] = torch.arange(72.0, dtype=torch.float64) / 10 if angles is None else angles
    chance = model(inputs)[:, 1]
    return chance.detach(), torch.autograd.grad(chance.sum(), model.angles)[0].flatten()


def test_known_chances_and_gradients():
    (chance, gradient), (_, shifted) = circuit(), circuit(gradient="shift")
    assert [chance.item(), gradient.norm().item()] == pytest.approx([0.480654, 0.344346], abs=1e-6)
    assert gradient[:3].tolist() == pytest.approx([0.0193, 0.0479, 0.0258], abs=5e-5)
    torch.testing.assert_close(shifted, gradient, rtol=0, atol=1e-12)
    for way in ("shift", "autograd"):
        chance, gradient = circuit(noise=0.01, gradient=way)
        assert [chance.item(), gradient.norm().item()] == pytest.approx([0.484177, 0.281643], abs=1e-6)
    assert circuit(0)[0].item() == pytest.approx(0.502862, abs=1e-6)


def test_shots_have_a_binomials_mean_and_variance():
    model = qudio((64,), 2, shots=50).double()
    model.angles.data.view(-1)[:] = torch.arange(72.0) / 10
    torch.manual_seed(0)
    with torch.no_grad():
        estimates = model(INPUT.expand(4000, -1))[:, 1]
        before = torch.get_rng_state()
        assert torch.equal(model.eval()(INPUT), model(INPUT)) and torch.equal(torch.get_rng_state(), before)
    assert estimates.mean().item() == pytest.approx(0.480654, abs=0.004)
    assert estimates.var().item() == pytest.approx(0.480654 * 0.519346 / 50, rel=0.08)


@pytest.mark.parametrize(("qubits", "layers", "features"), [(6, 4, 64), (5, 2, 20), (1, 1, 2)])
def test_the_circuit_agrees_with_pennylane(qubits, layers, features):
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=qubits), interface="torch")
    def reference(angles, sample):
        qml.AmplitudeEmbedding(sample, range(qubits), pad_with=0, normalize=True)
        for layer in angles:
            for qubit, (x, y, z) in enumerate(layer):
                for gate, angle in ((qml.RZ, z), (qml.RY, y), (qml.RX, x)):
                    gate(angle, qubit)
            for control in [*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)]:
                qml.CNOT([control, control + 1])
        return qml.probs(qubits - 1)

    rng = np.random.default_rng(qubits)
    angles = torch.from_numpy(rng.uniform(0, 7, (layers, qubits, 3))).requires_grad_()
    samples = torch.from_numpy(rng.normal(size=(2, features)))
    expected = torch.stack([reference(angles, sample)[0] for sample in samples])
    chance, gradient = circuit(angles.detach().flatten(), samples, qubits=qubits, layers=layers, gradient="shift")
    torch.testing.assert_close(chance, expected.detach(), rtol=0, atol=1e-12)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), angles)[0].flatten(), rtol=0, atol=1e-12)


def test_it_tells_zeros_from_ones():
    assert run(JOB)["accuracy"] >= 0.97


@pytest.mark.parametrize("gradient", ["shift", "autograd"])
def test_cd_grab_takes_the_step_that_sgd_takes_on_a_whole_shard(gradient):
    job = JOB | {"model": {"name": "qudio", "layers": 1, "gradient": gradient}, "batch": 64, "steps": 2}
    losses = [run(job | {"method": method})["test_loss"] for method in ("sgd", "cd_grab")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_an_input_that_is_no_state_is_refused():
    with pytest.raises(QuorumError, match="all zero"):
        circuit(inputs=0 * INPUT)
