"""Loader processes: the same batches sooner, and what happens when they fail."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from multiprocessing.synchronize import Event

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quorumsgd import QuorumError, run
from quorumsgd.config.load import load_config
from quorumsgd.data.digits import digits
from quorumsgd.data.loaders import Loaders, default_loaders
from quorumsgd.data.samples import Images
from quorumsgd.plan.prepare import prepare
from tests.commands import alive, events, metrics, pids, reach, summary, until
from tests.methods.jobs import JOBS
from tests.runs.jobs import ENDLESS, undisturbed

JOB = {"workers": 3, "steps": 6, "transport": "inprocess", "device": "cpu"}


class Jittered:
    """Random transforms, one of which sums over enough numbers for torch to use several threads."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.eye(3)[index % 3] + torch.rand(3, 40_000).sum() / 1e5 * torch.randn(3), index % 3


def jittered():
    return Jittered(), [(torch.eye(3)[index], index) for index in range(3)]


@pytest.fixture(scope="module")
def shard_and_loaders():
    shard = prepare(load_config(JOB | {"data": jittered, "batch": 2})).shard(1)
    with closing(Loaders(shard, 2, torch.get_num_threads(), repeats=1, seconds=300)) as loaders:
        yield shard, loaders


@given(jumps=st.lists(st.integers(-6, 8), max_size=8))
def test_any_order_of_requests_gets_each_numbers_own_batch(shard_and_loaders, jumps):
    (shard, loaders), number = shard_and_loaders, 3
    for jump in jumps:
        number += jump
        torch.testing.assert_close(loaders.batch(number), shard.load(number), rtol=0, atol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"data": jittered, "batch": 4, "threads": 2, "accumulate": 2},
        {"data": jittered, "batch": 4, "batched": True},
        {"f": 1, "attack": "backdoor"},
        *[JOBS[name] | {"steps": 4} for name in ("sampa", "local_sgd", "d_rr", "fegan")],
    ],
)
def test_the_model_is_the_same_for_any_number_of_loaders(keys):
    before = set(multiprocessing.active_children())
    assert len({run(JOB | keys | {"loaders": loaders})["model_sha256"] for loaders in (0, 2)}) == 1
    until(lambda: set(multiprocessing.active_children()) <= before)


def test_batches_are_made_in_other_processes():
    class TellsItsProcess(Jittered):
        def __getitem__(self, index):
            return torch.tensor([float(os.getpid())]), index % 3

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            makers.update(inputs.flatten().tolist())
            return super().forward(0 * inputs)

    makers = set()
    run(JOB | {"data": lambda: (TellsItsProcess(),) * 2, "model": lambda: Model(1, 3), "loaders": 2})
    assert len(makers - {os.getpid()}) == 3 * 2


def test_a_signal_to_every_process_and_a_resume_with_other_loaders_give_the_same_model(commands, tmp_path):
    job, out = {"workers": 2, "device": "cpu"}, tmp_path / "out"
    command = commands.start("run", commands.config(**job, steps=ENDLESS, loaders=2), "--out", out)
    reach(out, 5)
    loaders = psutil.Process(pids(out)["worker", 0]).children()
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait() == 130 and len(loaders) == 2 and not events(out, "rejected")
    until(lambda: not any(alive(loader.pid) for loader in loaders))
    steps = len(metrics(out)) + 3
    commands.start("run", "--out", out, "--resume", "--set", f"steps={steps}", "--set", "loaders=1").succeeds()
    assert summary(out)["model_sha256"] == undisturbed(job, steps=steps)


def test_a_worker_whose_loader_dies_says_so_and_is_restarted(commands, tmp_path):
    out = tmp_path / "out"
    command = commands.start("run", commands.config(workers=4, f=1, steps=ENDLESS, loaders=1), "--out", out)
    reach(out, 5)
    psutil.Process(pids(out)["worker", 1]).children()[0].kill()
    until(lambda: events(out, "lost", 1))
    until(lambda: "worker 1 stopped: a loader process has died or hangs" in command.output)
    until(lambda: len(events(out, "joined", 1)) == 2)
    assert "Traceback" not in command.output


def test_a_loader_s_death_is_raised_only_where_a_batch_is_asked_for():
    shard = prepare(load_config(JOB)).shard(0)
    others = set(multiprocessing.active_children())
    with closing(Loaders(shard, 1, 1, 1, 60)) as loaders:
        loaders.batch(0)
        (loader,) = set(multiprocessing.active_children()) - others
        loader.kill()
        until(lambda: not alive(loader.pid))
        signal.raise_signal(signal.SIGCHLD)
        until(lambda: not loader.is_alive())
        with pytest.raises(QuorumError, match=r"has died or hangs \(it was killed by SIGKILL\)"):
            loaders.batch(1)


def die_with_the_lock_of_any_event_that_a_loader_reads():
    is_set = Event.is_set

    def fatal_in_a_loader(event):
        if torch.utils.data.get_worker_info():
            event._cond.acquire()
            os.kill(os.getpid(), signal.SIGKILL)
        return is_set(event)

    Event.is_set = fatal_in_a_loader


def test_a_loader_shares_no_event_whose_lock_could_block_its_worker(commands):
    config = commands.config(**JOB, loaders=1)
    commands.start("run", config, "--out", "out", prelude=die_with_the_lock_of_any_event_that_a_loader_reads).succeeds()


def test_a_bad_sample_is_named_as_without_loaders():
    class Broken(Jittered):
        targets = [index % 3 for index in range(100)]

        def __len__(self):
            return 100

        def __getitem__(self, index):
            return torch.ones(3) * (1 / (index - 99)), index % 3

    messages, parts = set(), (Broken(), jittered()[1])

    def data():
        return parts

    for loaders in (0, 1):
        with pytest.raises(QuorumError, match="sample 99 of .* failed with ZeroDivisionError") as raised:
            run(JOB | {"data": data, "batch": 8, "loaders": loaders})
        messages.add(str(raised.value))
    assert len(messages) == 1


def test_by_default_only_a_gpu_gets_loaders_and_only_for_built_in_images_that_take_work():
    own, plain, gpu = prepare(load_config(JOB | {"data": jittered})).data.train, digits().train, torch.device("cuda", 0)
    augmented = Images(plain.source, plain.pixels, augment=True)
    assert [default_loaders(augmented, gpu, cores) for cores in (0, 2, 64)] == [0, 2, 4]
    assert default_loaders(augmented, torch.device("cpu"), 64) == 0
    assert default_loaders(plain, gpu, 64) == default_loaders(own, gpu, 64) == 0


def test_a_file_that_was_open_before_and_a_buffer_that_is_reused_give_the_same_model(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(90)))

    class FromOneFile(Jittered):
        buffer = torch.empty(4, 3)

        def __getitem__(self, index):
            file.seek(3 * index)
            time.sleep(0.001)
            return torch.tensor(list(file.read(3))) / 90, index % 3

        def collate_fn(self, samples):
            inputs, labels = zip(*samples, strict=True)
            return torch.stack(inputs, out=self.buffer) if len(inputs) == 4 else torch.stack(inputs), torch.tensor(
                labels
            )

    with (tmp_path / "bytes").open("rb", buffering=0) as file:
        job = JOB | {"data": lambda: (FromOneFile(), jittered()[1]), "batch": 4, "steps": 20}
        assert run(job | {"loaders": 2})["model_sha256"] == run(job)["model_sha256"]


def test_a_frozen_loader_ends_a_run_in_one_process(commands, tmp_path):
    config = commands.config(**JOB | {"workers": 1, "steps": ENDLESS}, loaders=1, deadline=4, patience=4)
    command = commands.start("run", config, "--out", "out")
    reach(tmp_path / "out", 2)
    (loader,) = psutil.Process(command.pid).children()
    loader.suspend()
    assert command.wait() == 1 and "a loader process has died or hangs" in command.output
    until(lambda: not alive(loader.pid))


def test_a_method_whose_batches_are_not_known_ahead_refuses_loaders():
    with pytest.raises(QuorumError, match="Set loaders to 0"):
        run(JOB | {"method": "cd_grab", "loaders": 1})
