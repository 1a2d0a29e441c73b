"""Below autograd, where every operator passes: checks its tensors' devices, counts, and marks its results."""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in.counts import count_copy, count_wait
from tests.stand_in.driver import CPU, driver, is_on
from tests.stand_in.generators import generators_in
from tests.stand_in.marks import is_pinned, mark, place_of, tensors_in

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the CPU
JOINING = {aten.cat, aten.stack}  # the other operators accept a scalar from the CPU
WAITING = {  # the host needs their value, their size or their error code
    *(aten.equal, aten.allclose, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors, aten._linalg_eigh),
    aten._linalg_svd,
}
NOT_DETERMINISTIC = {  # some of those that `torch.use_deterministic_algorithms` lists
    *(aten._adaptive_avg_pool2d_backward.default, aten.adaptive_max_pool2d_backward.default),
    *(aten.grid_sampler_2d_backward.default, aten.histc.default, aten.median.dim),
}
NO_REDUCTION = 0


class _Intent(threading.local):
    """What the running function of torch meant. Its operators cannot tell, since they are all told "cpu"."""

    asked: torch.device | None = None  # its `device` argument
    inherited: torch.device | None = None  # the GPU of its tensors, where it makes any others that it needs


_intent = _Intent()


class Intending:
    """Sets the intent for a block. It wraps every call of torch, for which `contextmanager` is too slow."""

    def __init__(self, asked: torch.device | None, inherited: torch.device | None = None) -> None:
        self._own = asked, inherited

    def __enter__(self) -> None:
        self._before = _intent.asked, _intent.inherited
        _intent.asked, _intent.inherited = self._own

    def __exit__(self, *_: object) -> None:
        _intent.asked, _intent.inherited = self._before


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket
        if op.is_view or not is_on():
            return op(*args, **kwargs)
        if name in (aten.copy_, aten._foreach_copy_):
            non_blocking = bool(args[2:] and args[2])
            for target, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=True):
                _copy(source, place_of(target), target.nbytes, is_pinned(target), non_blocking)
            return op(*args, **kwargs)
        device = _device_of_result(op, args, kwargs)
        if name is aten._to_copy:
            size = args[0].numel() * (kwargs.get("dtype") or args[0].dtype).itemsize
            _copy(args[0], device, size, False, kwargs.get("non_blocking", False))
        if device == CPU:
            return op(*args, **kwargs)
        driver().use(device.index)
        _check_deterministic(op, args)
        if name is aten._local_scalar_dense:
            count_copy(device, CPU, args[0].itemsize, pinned=True)
        elif name in WAITING or op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None:
            count_wait()
        if (drawing := _with_generator(op)) and not generators_in(args, kwargs):
            op, kwargs = drawing, kwargs | {"generator": torch.cuda.default_generators[device.index]}
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            mark(tensor, place=device)
        return result


def _check_deterministic(op: OpOverload, args: Any) -> None:
    adds_atomically = (
        op is aten.nll_loss2d_forward.default and args[3] != NO_REDUCTION,
        op is aten.bincount.default and len(args) > 1 and args[1] is not None,
    )
    if (op in NOT_DETERMINISTIC or any(adds_atomically)) and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{op} does not have a deterministic implementation on CUDA")


def _copy(source: Tensor, target: torch.device, size: int, into_pinned: bool, non_blocking: bool) -> None:
    home = place_of(source)
    for gpu in {home, target} - {CPU}:
        driver().use(gpu.index)
    if home != CPU or source.ndim or _intent.asked:  # else a number is assigned, which travels with the kernel
        count_copy(home, target, size, into_pinned or is_pinned(source), non_blocking)


def _device_of_result(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.device:
    name = op.overloadpacket
    if name in INDEXING:
        _check_indices(args[0], tensors_in(args[1]))
        args = (args[0], *args[2:])
    given = tensors_in(*args, *kwargs.values())
    if _intent.asked and (not given or "device" in kwargs or name is aten._to_copy):
        return _intent.asked
    if not given:
        return _intent.inherited or CPU
    written = tensors_in(kwargs.get("out", args[0])) if op._schema.is_mutable else []
    devices = {
        place
        for tensor in given
        if (place := place_of(tensor)) != CPU or tensor.ndim or name in JOINING or any(tensor is w for w in written)
    }
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {found}!")
    return devices.pop() if devices else CPU


def _check_indices(indexed: Tensor, indices: list[Tensor]) -> None:
    home = place_of(indexed)
    for index in indices:
        if place_of(index) not in (CPU, home):
            raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({home})")
        if place_of(index) == CPU:
            count_copy(CPU, home, index.nbytes, is_pinned(index))
        elif index.dtype == torch.bool:
            count_wait()


@cache
def _with_generator(op: OpOverload) -> OpOverload | None:
    """Return the form of a random operator that takes a generator."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    wanted = {(argument.name, str(argument.type)) for argument in op._schema.arguments}
    wanted.add(("generator", "Optional[Generator]"))
    forms = [op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())]
    return next((form for form in forms if {(a.name, str(a.type)) for a in form._schema.arguments} == wanted), None)
