"""A state-vector simulation of QUDIO's circuit, for many sets of angles and many inputs at once."""

import torch
from torch import Tensor


def last_qubit_zero(angles: Tensor, amplitudes: Tensor) -> Tensor:
    """Map angles (sets, layers, qubits, 3) and inputs (examples, 2^qubits) to probabilities (sets, examples)."""
    sets, layers, qubits, _ = angles.shape
    gates = _rotations(angles)
    state = amplitudes.T.to(gates.dtype).expand(sets, -1, -1)
    sources = _entangler(qubits).to(angles.device)
    for layer in range(layers):
        for qubit in range(qubits):  # qubit 0 is the most significant bit
            halves, gate = state.reshape(sets, 2**qubit, 1, 2, -1), gates[:, layer, qubit, None, :, :, None]
            state = gate[..., 0, :] * halves[..., 0, :] + gate[..., 1, :] * halves[..., 1, :]
        state = state.reshape(sets, 2**qubits, -1)[:, sources]
    even = state[:, ::2]
    return (even.real.square() + even.imag.square()).sum(dim=1)


def _rotations(angles: Tensor) -> Tensor:
    """Return RX · RY · RZ for each triple of angles."""
    paulis = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]], device=angles.device)
    half = angles[..., None, None] / 2
    about_x, about_y, about_z = (half.cos() * torch.eye(2).to(angles) - 1j * half.sin() * paulis).unbind(dim=-3)
    return about_x @ about_y @ about_z


def _entangler(qubits: int) -> Tensor:
    """Return where each amplitude comes from after the CNOTs on (0, 1), (2, 3), ... and then (1, 2), (3, 4), ..."""
    sources = indices = torch.arange(2**qubits)
    for control in (*range(0, qubits - 1, 2), *range(1, qubits - 1, 2)):
        bit = 1 << (qubits - 1 - control)
        sources = sources[indices ^ ((indices & bit) >> 1)]
    return sources
