"""A user's rules, attacks, losses and models beside tensors on a GPU."""

from functools import partial

import pytest
import torch
from torch import nn

from quorumsgd import QuorumError, aggregate, run
from tests.runs.training import trained, with_dropout

JOB = {"workers": 5, "f": 1, "steps": 3, "transport": "inprocess", "device": "cuda"}


def added_in_place(like, generator):
    noise = torch.randn(like.shape, generator=generator)
    noise += like
    return noise.to(like) - like


DRAWS = {
    "on the device": lambda like, generator: torch.randn(like.shape, generator=generator, device=like.device),
    "on the generator's": lambda like, generator: torch.randn(like.shape, generator=generator, device=generator.device),
    "in place": lambda like, generator: torch.empty_like(like).normal_(generator=generator),
    "on the cpu, and moved": lambda like, generator: torch.randn(like.shape, generator=generator).to(like),
    "on the cpu, and mixed": lambda like, generator: 0 * like + torch.randn(like.shape, generator=generator),
    "on the cpu, and left": lambda like, generator: torch.randn(like.shape, generator=generator),
    "through numpy": lambda like, generator: torch.tensor(torch.randn(len(like), generator=generator).numpy()),
    "added to in place": added_in_place,
}


@pytest.mark.parametrize("how", DRAWS)
def test_a_rule_draws_from_its_generator(how):
    def noise(rows, generator):
        return DRAWS[how](rows[0], generator)

    rows = torch.ones(3, 4000, device="cuda")
    first, again, other = (aggregate(rows, noise, seed=seed) for seed in (1, 1, 2))
    assert first.is_cuda and torch.equal(first, again) and not torch.equal(first, other)
    assert abs(first.mean().item()) < 0.1 and abs(first.std().item() - 1) < 0.1


@pytest.mark.parametrize("how", DRAWS)
def test_an_attack_draws_from_its_generator(how):
    def noise(gradient, generator):
        return DRAWS[how](gradient, generator)

    attacker = run(JOB | {"attack": noise, "rule": "median"})["workers"][0]
    assert (attacker["replies"], attacker["rejected"]) == (3, 0) and attacker["suspicion"] > 0.9


@pytest.mark.parametrize("how", ["on the device", "on the cpu, and mixed"])
def test_a_server_attack_draws_from_its_generator(how):
    def noise(model, generator):
        return DRAWS[how](model, generator)

    lying = run(JOB | {"servers": 4, "f_servers": 1, "server_attack": noise, "deterministic": True})
    assert lying["model_sha256"] == run(JOB | {"deterministic": True})["model_sha256"]


def through_batch_norm(rows):
    norm = nn.BatchNorm1d(rows.shape[1], momentum=1.0, affine=False)
    norm(rows)
    return norm.running_mean


def seeded_anew(rows, generator):
    return torch.randn(rows.shape[1], generator=generator.manual_seed(3))


@pytest.mark.parametrize("rule", [through_batch_norm, seeded_anew])
def test_a_rule_that_writes_to_cpu_tensors_or_seeds_its_generator_does_as_on_the_cpu(rule):
    rows = torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(aggregate(rows.cuda(), rule).cpu(), aggregate(rows, rule))


WEIGHTS = torch.linspace(0.1, 3, 10)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "loss",
    [lambda: nn.CrossEntropyLoss(weight=WEIGHTS), lambda: partial(nn.functional.cross_entropy, weight=WEIGHTS)],
    ids=["module", "function"],
)
def test_a_loss_with_class_weights_trains_as_on_the_cpu(tmp_path, loss, batched):
    (_, on_gpu), (_, on_cpu) = (
        trained(tmp_path, loss=loss, steps=5, device=device, batched=batched) for device in ("cuda", "cpu")
    )
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0, atol=1e-4)


class WithLooseTensor(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.offsets = torch.ones(10)

    def forward(self, images):
        return super().forward(images.flatten(1)) + self.offsets


@pytest.mark.parametrize("transport", ["inprocess", "rpc"])
def test_a_model_that_fails_only_on_the_gpu_is_refused_before_step_1(tmp_path, transport):
    with pytest.raises(QuorumError, match=r"(?s)fails on cuda:0 with .*same device.*parameters or buffers"):
        run(JOB | {"model": WithLooseTensor, "transport": transport}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_batching_is_checked_on_the_gpu():
    class NoisyOnGpu(nn.Linear):
        def forward(self, images):
            noise = torch.randn(len(images), 64, device=images.device) if images.is_cuda else 0
            return super().forward(images.flatten(1) + noise)

    job = JOB | {"model": lambda: NoisyOnGpu(64, 10), "batched": True}
    assert run(job | {"device": "cpu"})["status"] == "finished"
    with pytest.raises(QuorumError, match="gives other gradients under vmap"):
        run(job)


def test_batched_workers_get_the_masks_of_fused_dropout(tmp_path, stand_in):
    stand_in.restart(gpus=1, fused_dropout=True)
    exact, batched, on_cpu = (
        trained(tmp_path, model=with_dropout, steps=3, **keys)[1]
        for keys in ({"device": "cuda"}, {"device": "cuda", "batched": True}, {})
    )
    torch.testing.assert_close(batched, exact, rtol=0, atol=2e-6)
    assert not torch.allclose(exact["5.weight"], on_cpu["5.weight"], atol=1e-4)


def test_deterministic_holds_for_the_run_and_no_longer():
    seen = set()

    def spy(outputs, targets):
        if outputs.is_cuda:
            seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32))
        return nn.functional.cross_entropy(outputs, targets)

    run(JOB | {"loss": spy, "deterministic": True})
    assert seen == {(True, False)}
    assert (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.allow_tf32) == (False, True)
