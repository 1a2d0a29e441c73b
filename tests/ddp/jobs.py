"""Small jobs under DDP, FSDP2 and HSDP, and the faults of one rank."""

import math
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from quorumsgd import protect

FAULTY = 0  # whose weights and buffers the others would take


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 4)).to(device)


def loss_of(model, rank, step, size=64):
    """Four classes with noisy labels, so that the loss levels off."""
    draws, device = torch.Generator().manual_seed(100 * step + rank), next(model.parameters()).device
    inputs = torch.randn(size, 12, generator=draws)
    labels = (inputs[:, :4] + torch.randn(size, 4, generator=draws)).argmax(dim=1)
    return nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))


@cache
def mesh_of(kind, device):
    """HSDP takes two shards for each replica, and leaves an odd rank out."""
    ranks = torch.arange(dist.get_world_size())
    if kind == "hsdp":
        return DeviceMesh(device, ranks[: len(ranks) // 2 * 2].view(-1, 2), mesh_dim_names=("replicas", "shards"))
    return DeviceMesh(device, ranks)


def wrapped(model, kind, **options):
    """With several parts. It is None on a rank that takes no part."""
    if kind == "ddp":
        return DistributedDataParallel(model, bucket_cap_mb=0.002, **options)
    mesh = mesh_of(kind, next(model.parameters()).device.type)
    if mesh.get_coordinate() is None:
        return None
    for unit in (model[2], model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False, **options)
    return model


def whole(tensors):
    return torch.cat([(each.full_tensor() if hasattr(each, "full_tensor") else each).flatten() for each in tensors])


def flip_a_bit(gradient):
    """One of the exponent's, in one number of each tensor."""
    flipped = gradient.clone(memory_format=torch.contiguous_format)
    flipped.view(-1).view(torch.int32)[torch.randint(gradient.numel(), ())] ^= 1 << int(torch.randint(23, 31, ()))
    return flipped


GRADIENT_FAULTS = {
    "flips exponent bits": flip_a_bit,
    "sends NaN": lambda gradient: gradient * math.nan,
    "scales by 100": lambda gradient: gradient * 100,
    "reverses its gradient": torch.neg,
}
FAULTS = [*GRADIENT_FAULTS, "has a damaged weight"]


class Fault:
    """It begins when it is struck. FSDP makes new parameters for each pass, so they are hooked as they are used."""

    def __init__(self, model, name):
        self._name, self._is_on, self._hooks = name, False, []
        self._weight = list(model.parameters())[-2]  # of the last layer
        for layer in model.modules() if name in GRADIENT_FAULTS else ():
            layer.register_forward_pre_hook(self._hook_the_weights)

    def strike(self):
        self._is_on = True
        if self._name == "has a damaged weight":
            own = self._weight.detach()
            (own.to_local() if hasattr(own, "to_local") else own).view(-1)[0] = 50

    def _hook_the_weights(self, layer, _):
        for weight in layer.parameters(recurse=False) if self._is_on else ():
            if not any(weight is each for each in self._hooks):
                self._hooks.append(weight)
                weight.register_hook(GRADIENT_FAULTS[self._name])


def trained(rank, kind, is_protected, fault=None, steps=40, device="cpu", f=1):
    """Return the loss on new samples, the weights and the suspects. The fault begins in the third step."""
    model = wrapped(network(device), kind)
    if model is None:
        return None
    guard, faulty = protect(model, f=f) if is_protected else None, Fault(model, fault)
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.7, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        if fault and (rank, step) == (FAULTY, 2):
            faulty.strike()
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
        schedule.step()
    weights = whole(model.parameters()).detach().cpu()
    with torch.no_grad():
        return loss_of(model, 99, steps, 4000).item(), weights, guard and guard.suspects
