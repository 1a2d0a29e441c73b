import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from quorumsgd import QuorumError, run
from quorumsgd.record.model_file import read_model
from tests.plain_pytorch.jobs import POINT_SET, SMALL, WHOLE_SET, assert_refused, assert_saved, saved, seeded
from tests.plain_pytorch.models import TwoLayers, WithExtraState

JOB = WHOLE_SET | {"data": (POINT_SET, POINT_SET)}


class SkipsBlocks(TwoLayers):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.BatchNorm1d(6) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if not self.training or torch.rand(()) < 0.5 else x
        return super().forward(x)


def test_batch_norms_that_a_pass_may_skip_are_all_trained(tmp_path):
    run(JOB | {"model": SkipsBlocks, "steps": 40, "workers": 3, "batch": 8}, tmp_path)
    state = saved(tmp_path)
    for block in range(8):
        assert state[f"blocks.{block}.num_batches_tracked"] > 5 and state[f"blocks.{block}.running_var"].ne(1).all()


def test_extra_state_is_saved_and_loads_again(tmp_path):
    run(JOB | {"model": WithExtraState}, tmp_path / "first")
    assert read_model(tmp_path / "first/model.safetensors", "model")["_extra_state"] == {"revision": 2}
    again = {"start_from": tmp_path / "first/model.safetensors", "optimizer": {"lr": 0}}
    run(JOB | {"model": WithExtraState} | again, tmp_path / "second")
    assert_saved(tmp_path / "second", saved(tmp_path / "first"), 0)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_start_from_takes_the_weights_of_a_wrapped_model(prefix, tmp_path):
    state = TwoLayers().state_dict()
    save_file({prefix + name: value for name, value in state.items()}, file := tmp_path / "wrapped.safetensors")
    run(JOB | {"model": TwoLayers, "start_from": file, "optimizer": {"lr": 0}}, tmp_path / "out")
    assert_saved(tmp_path / "out", state, 0)


def test_the_users_own_object_is_left_as_it_was(tmp_path):
    model = seeded(TwoLayers)()
    run(JOB | {"model": model}, tmp_path)
    torch.testing.assert_close(model.state_dict(), seeded(TwoLayers)().state_dict(), atol=0, rtol=0)
    assert not saved(tmp_path)["out.weight"].equal(model.out.weight)


class FailsInBackward(TwoLayers):
    def forward(self, x):
        return self.out(self.first(x).sigmoid().add_(1))


class FailsInEvaluation(TwoLayers):
    def forward(self, x):
        return super().forward(x) if self.training else ["a box"]


class CannotBeSaved(WithExtraState):
    def get_extra_state(self):
        return object()


class CountsInExtraState(WithExtraState):
    passes = 0

    def forward(self, x):
        self.passes += 1
        return super().forward(x)

    def get_extra_state(self):
        return self.passes


class GrowsASavedBuffer(TwoLayers):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[:, 0]])
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (FailsInBackward, "fails to give a gradient .* inplace operation"),
        (FailsInEvaluation, "trains, but fails in evaluation"),
        (CannotBeSaved, "cannot be saved"),
        (CountsInExtraState, "changes its extra state in training"),
        (GrowsASavedBuffer, "changes the shape of its buffer seen"),
        (lambda: TwoLayers().half(), "trains parameters of torch.float16"),
    ],
)
def test_what_would_fail_later_is_refused_before_step_1(model, message, tmp_path):
    assert_refused(JOB | {"model": model}, message, tmp_path)


class WritesLateToALargeBuffer(TwoLayers):
    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(100_000))

    def forward(self, x):
        self.bank[0] += len(x) > 4
        return super().forward(x)


def test_a_buffer_that_was_taken_for_a_constant_never_changes_unseen(tmp_path):
    with pytest.raises(QuorumError, match="has changed its buffer bank"):
        run(SMALL | JOB | {"model": WritesLateToALargeBuffer}, tmp_path)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_model_that_writes_to_a_frozen_parameter_is_refused(through_data, tmp_path):
    class WithTeacher(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.teacher = nn.Parameter(torch.zeros(3, 6), requires_grad=False)

        def forward(self, inputs):
            (self.teacher.data if through_data else self.teacher).lerp_(self.weight.detach(), 0.1)
            return super().forward(inputs)

    assert_refused({"model": WithTeacher, "data": (POINT_SET, POINT_SET)}, "frozen parameter teacher", tmp_path)
