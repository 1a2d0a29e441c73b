"""The examples for transformers, Lightning and Accelerate on three gloo ranks, and their resumes."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from quorumsgd import QuorumError
from tests.ddp.ranks import gloo_ranks
from tests.ddp.trainers import example


@pytest.fixture(scope="module")
def on_three(tmp_path_factory):
    with gloo_ranks(3, tmp_path_factory.mktemp("ranks")) as call:
        yield call


def assert_it_has_learnt_and_named_rank_1(line):
    assert int(re.fullmatch(r"accuracy (\d+)%, suspects \[1\]", line)[1]) >= 85


def steps_of(guard):
    return int(guard.state_dict()["steps"])


def with_the_trainer(rank, folder):
    line, names = example(rank, "trainer", folder)
    arguments, model, protect = names["arguments"], names["Classifier"](), names["Protect"](f=1)
    arguments.max_steps = 32

    def damage(*_):
        """Too little to be seen in a gradient, and just before rank 0 saves the model."""
        model.layers[0].bias.data[0] += 1e-3 * (rank == 0)

    trainer = names["Trainer"](model, arguments, train_dataset=names["SAMPLES"], callbacks=[protect])
    with register_optimizer_step_post_hook(damage):
        trainer.train(resume_from_checkpoint=True)
    return line, steps_of(protect.guard), protect.guard.suspects, model.layers[0].bias.detach()


def test_the_trainer_is_protected_resumes_its_guard_and_saves_sound_weights(on_three, tmp_path):
    (line, steps, suspects, _), *_, (*_, sound) = on_three(with_the_trainer, tmp_path)
    assert_it_has_learnt_and_named_rank_1(line)
    assert (steps, suspects) == (32, [0, 1])
    assert load_file(tmp_path / "runs/trainer/checkpoint-32/model.safetensors")["layers.0.bias"].equal(sound)


def with_lightning(rank, folder):
    line, names = example(rank, "lightning", folder)
    torch.distributed.barrier()
    protect, (checkpoint,) = names["Protect"](f=1), folder.glob("runs/checkpoints/*")
    trainer = names["lightning"].Trainer(max_steps=32, callbacks=[protect], **names["options"])
    trainer.fit(names["Digits"](), names["DataLoader"](names["SAMPLES"], 32), ckpt_path=checkpoint)
    return line, steps_of(protect.guard)


def test_lightning_is_protected_off_cuda_and_resumes_its_guard(on_three, tmp_path):
    line, steps = on_three(with_lightning, tmp_path)[0]
    assert_it_has_learnt_and_named_rank_1(line)
    assert steps == 32


def with_accelerate(rank, folder):
    line, names = example(rank, "accelerate", folder)
    accelerator, guard, saved = names["accelerator"], names["guard"], steps_of(names["guard"])
    accelerator.wait_for_everyone()
    accelerator.backward(names["model"].train()(**names["batch"])["loss"])
    later = steps_of(guard)
    accelerator.load_state("runs/accelerate")
    return line, [later - saved, steps_of(guard) - saved]


def test_accelerate_is_protected_and_stores_its_guard(on_three, tmp_path):
    line, steps = on_three(with_accelerate, tmp_path)[0]
    assert_it_has_learnt_and_named_rank_1(line)
    assert steps == [1, 0]


def test_one_process_is_refused_and_not_left_unprotected(tmp_path):
    import transformers

    from quorumsgd.integrations.transformers import Protect

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=[{}], callbacks=[Protect()])
    with pytest.raises(QuorumError, match="torchrun"):
        trainer.train()
