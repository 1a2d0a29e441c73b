"""Compiles a kernel for this CPU once, and keeps the machine code on disk."""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from quorumsgd.aggregators.kernels.emitter import Emitter, Machine
from quorumsgd.system.files import cache_home, replacing

Program = Callable[..., None]
_LOCK = threading.Lock()
_LIBRARIES: dict[str, Any] = {}  # machine code is unloaded when its library is collected


@cache
def host() -> Machine:
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # not reported on every platform; the CPU's name implies them
        features = ""
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def cache_folder() -> Path:
    return cache_home() / "kernels"


def emit(machine: Machine, program: Program, *parameters: Any) -> str:
    emitter = Emitter(machine)
    program(emitter, *parameters)
    return emitter.finish()


def machine_code(machine: Machine, source: str) -> bytes:
    target = binding.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=3, reloc="pic", codemodel="small"
    )
    module = binding.parse_assembly(source)
    module.data_layout = str(target.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(target.emit_object(module))


@cache
def compiled(machine: Machine, program: Program, *parameters: Any) -> Any:
    """Return the kernel as a C function, which runs without the interpreter lock."""
    source = emit(machine, program, *parameters)
    name = hashlib.sha256(f"{machine}{binding.llvm_version_info}{source}".encode()).hexdigest()
    with _LOCK:
        if name not in _LIBRARIES:
            linker = _linker()
            code = _read_cached(name) or _write_cached(name, machine_code(machine, source))
            _LIBRARIES[name] = (
                binding.JITLibraryBuilder().add_object_img(code).export_symbol("kernel").link(linker, name)
            )
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_LIBRARIES[name]["kernel"])


@cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


def _read_cached(name: str) -> bytes | None:
    with suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        stored = (cache_folder() / name).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _write_cached(name: str, code: bytes) -> bytes:
    with suppress(OSError, RuntimeError):  # without a cache the same code is compiled again next time
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(cache_folder() / name) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
    return code
