import os
from contextlib import suppress

import pytest

from quorumsgd.launch.environment import ENVIRONMENT
from tests.commands import Commands
from tests.hosts import network

os.environ.update(ENVIRONMENT)  # torch reads it as it loads, so the fixtures below import torch late
with suppress(ModuleNotFoundError):  # tests/cuda does without it
    from hypothesis import settings

    settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
    settings.load_profile("quick")

SLOW = (
    *("bench/", "cuda/", "ddp/", "deploy/", "simulation/"),
    *("aggregators/test_triton.py", "aggregators/test_against_reference.py", "attacks/test_goals.py"),
    *("attacks/test_harm.py", "compression/test_runs.py", "methods/test_on_the_runtime.py"),
    *("plain_pytorch/test_objects.py", "runs/test_loaders.py", "runs/test_processes.py", "runs/test_training.py"),
    "transport/test_exit.py",
)


def pytest_collection_modifyitems(items):
    """`make test-fast` leaves out the tests that start commands, and the slowest files."""
    for item in items:
        if "commands" in item.fixturenames or item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")


@pytest.fixture
def commands(tmp_path):
    """Starts `quorumsgd` commands as real processes in the test's folder, and ends those that are left."""
    started = Commands(tmp_path)
    yield started
    started.close()


@pytest.fixture
def hosts():
    """The names of four network namespaces on one switch."""
    with network(4) as names:
        yield names


@pytest.fixture(scope="session")
def has_real_gpu():
    """Starts CUDA here. Commands and RPC runs fork from fresh interpreters, so they can still start it too."""
    import torch

    with suppress(RuntimeError):  # a GPU that is listed but unusable
        if torch.cuda.is_available():
            torch.cuda.init()
    return torch.cuda.is_initialized()


@pytest.fixture(autouse=True)
def real_gpu_hidden(request, has_real_gpu):
    """A test that asks for no GPU sees none, so that `device: auto` is the CPU on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        if has_real_gpu and not {"gpu", "stand_in"} & set(request.fixturenames):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr("torch.cuda.device_count", lambda: 0)
            patch.setattr("torch.cuda.is_available", lambda: False)
            patch.setattr("torch.cuda.is_initialized", lambda: False)
        yield


@pytest.fixture
def stand_in():
    """The stand-in GPU, even beside a real one. See tests/stand_in."""
    from tests import stand_in

    with stand_in.switched_on():
        yield stand_in


@pytest.fixture
def gpu(request, has_real_gpu):
    """The first GPU: a real one if there is one, and else the stand-in's."""
    import torch

    if not has_real_gpu or "stand_in" in request.fixturenames:
        request.getfixturevalue("stand_in")
    return torch.device("cuda", 0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The folder of a small GPT-2."""
    for extra in ("peft", "transformers"):
        pytest.importorskip(extra)
    from tests.plain_pytorch.small_gpt import write_small_gpt

    return write_small_gpt(tmp_path_factory.mktemp("small"))
