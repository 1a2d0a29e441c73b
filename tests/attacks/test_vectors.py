"""What each attack sends, for g = (1, -2) and honest rows with the mean (2, -4) and the deviation (1, 2)."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from quorumsgd import QuorumError
from quorumsgd.attacks.base import View
from quorumsgd.data.shard import Shard
from quorumsgd.messages import Message
from tests.attacks.views import attack, data, setting

G = torch.tensor([1.0, -2], dtype=torch.float64)
H = torch.tensor([[1.0, -2], [2, -6], [3, -4]], dtype=torch.float64)
LONG = torch.ones(50_000)


def sent(name, gradient=G, honest=H, attackers=1, rule="average", rank=0, step=1, state=None, **options):
    view = View(setting(len(honest) + attackers, attackers, rule), rank, step, gradient, honest, state or {})
    before = gradient.clone(), honest.clone()
    row = attack(name, **options).forge(view)
    assert torch.equal(gradient, before[0]) and torch.equal(honest, before[1])
    return row


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("none", {}, (1, -2)),
        ("inf", {}, (math.inf, math.inf)),
        ("nan", {}, (math.nan, math.nan)),
        ("reverse", {}, (-10, 20)),
        ("sign_flip", {}, (-1, 2)),
        ("lie", {"z": 1.5}, (0.5, -7)),
        ("empire", {}, (-0.2, 0.4)),
        ("optimal_alie", {}, (2 - 125.257224, -4 - 2 * 125.257224)),
        ("optimal_ipm", {}, (-2 * 125.257224, 4 * 125.257224)),
        ("mimic", {}, (1, -2)),
        ("mimic", {"target": 2}, (3, -4)),
        ("min_max", {}, (0.938675, -6.122650)),
        ("min_sum", {}, (1, -6)),
        ("min_sum", {"direction": "unit"}, (1, -2)),  # a step of √5 against (2, -4)
        ("min_sum", {"direction": "sign"}, (2 - 2.5**0.5, -4 + 2.5**0.5)),
        ("backdoor", {"scale": 3}, (3, -6)),
    ],
)
def test_known_answers(name, options, expected):
    assert sent(name, **options).tolist() == pytest.approx(expected, abs=3e-6, nan_ok=True)


def test_spread_gives_each_attacker_its_own_columns_at_the_median_length():
    rows = sent("spread", attackers=2, block=1)  # the median honest row is (3, -4)
    assert rows.flatten().tolist() == pytest.approx([-5, 0, 0, 5])


@pytest.mark.parametrize("name", ["alie", "min_max", "min_sum", "optimal_alie"])
def test_one_honest_row_has_no_deviation_to_hide_in(name):
    assert sent(name, honest=H[:1], **({"z": 2} if name == "alie" else {})).tolist() == [1, -2]


@pytest.mark.parametrize("direction", ["std", "unit", "sign"])
def test_min_max_goes_exactly_as_far_as_the_honest_rows_are_apart(direction):
    honest = torch.randn(9, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    row = sent("min_max", honest[0], honest, direction=direction)
    assert (honest - row).norm(dim=1).max() == pytest.approx(torch.pdist(honest).max())


def test_random_attacks_have_their_distributions():
    uniform, normal, dropped = sent("random", LONG), sent("gaussian", LONG, mean=50), sent("drop", LONG)
    assert uniform.min() >= 0 and uniform.max() < 1 and uniform.mean() == pytest.approx(0.5, abs=0.01)
    assert [normal.mean(), normal.std()] == pytest.approx([50, 200], abs=3)
    assert dropped.unique().tolist() == [0, 1] and dropped.mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("name", ["random", "gaussian", "drop"])
def test_draws_are_new_for_each_rank_and_step(name):
    places = [(0, 1), (1, 1), (0, 2), (0, 1)]
    assert len({tuple(sent(name, LONG[:200], rank=rank, step=step).tolist()) for rank, step in places}) == 3


def test_fang_halves_its_push_until_krum_picks_it():
    honest = torch.cat([H, torch.tensor([[-1.0, 1], [0, -3]])])
    assert sent("fang", honest=honest, attackers=2, rule="krum").tolist() == pytest.approx([-0.559017, 0.559017])


def test_fang_pushes_each_coordinate_past_the_honest_extreme():
    honest = torch.cat([H, torch.tensor([[-1.0, -9], [5, 2], [5, 1]])], dim=1)  # two more columns cross zero
    rows = torch.stack([sent("fang", honest[0], honest, rule="median", rank=rank) for rank in range(200)])
    assert rows.amin(0).tolist() == pytest.approx([0.5, -2, -2, 2], abs=0.1)
    assert rows.amax(0).tolist() == pytest.approx([1, -1, -1, 4], abs=0.1)


def test_the_search_stops_where_the_rule_would_drop_the_attacker():
    # cge keeps the 3 shortest of 4 rows. -epsilon * (2, -4) is kept while 20 epsilon² <= 40, the longest honest row.
    epsilon = sent("optimal_ipm", rule="cge")[1] / 4
    assert 2**0.5 / 2 ** (1 / 32) - 1e-9 <= epsilon <= 2**0.5 + 1e-9


def test_the_search_leaves_the_rules_state_alone():
    state = {"centre": torch.tensor([2.0, -4], dtype=torch.float64)}
    row = sent("optimal_ipm", rule="centered_clipping", state=state)
    assert state["centre"].tolist() == [2, -4] and row[0] < 0 < row[1]


def test_alie_has_the_papers_default_and_warns_where_that_is_harmless():
    assert attack("alie").strength(setting(15, 3)) == pytest.approx(0.2104, abs=1e-4)
    assert attack("alie").check(setting(15, 3)) is None
    for workers, attackers in ((7, 1), (8, 2), (8, 1)):
        assert "Set attack.z" in attack("alie").check(setting(workers, attackers))
    assert attack("alie").strength(setting(7, 4)) == attack("alie").strength(setting(7, 3))
    with pytest.raises(QuorumError, match="Set attack.z"):
        attack("alie").check(setting(2, 1))


@pytest.mark.parametrize(("name", "options"), [("alie", {"z": 0}), ("drop", {"p": 0}), ("backdoor", {"fraction": 0})])
def test_an_attack_that_changes_nothing_says_so(name, options):
    assert "Set attack." in attack(name, **options).check(setting())


def batches(name, **options):
    shard = Shard(data().train, np.arange(100), 25, 0, 0)
    return shard.batch(0), attack(name, **options).poison(shard, setting()).batch(0)


def test_label_flip_mirrors_the_labels():
    clean, poisoned = batches("label_flip")
    assert torch.equal(clean.inputs, poisoned.inputs) and (clean.targets + poisoned.targets == 9).all()


def test_backdoor_marks_and_relabels_the_first_samples():
    clean, poisoned = batches("backdoor", fraction=0.28, size=2, target=7)
    expected = clean.inputs.clone()
    expected[:7, :, 6:, 6:] = (1 - 0.305) / 0.376
    torch.testing.assert_close(poisoned.inputs, expected)
    assert poisoned.targets.tolist() == [7] * 7 + clean.targets[7:].tolist()


def test_the_checker_is_a_chessboard_in_the_middle():
    clean, poisoned = batches("backdoor", fraction=1, size=2, trigger="checker")
    black, white = (0 - 0.305) / 0.376, (1 - 0.305) / 0.376
    expected = clean.inputs.clone()
    expected[:, :, 3:5, 3:5] = torch.tensor([[white, black], [black, white]])
    torch.testing.assert_close(poisoned.inputs, expected)


def test_the_blend_moves_each_pixel_by_a_tenth_of_its_range_in_one_pattern():
    clean, poisoned = batches("backdoor", fraction=1, trigger="blend")
    before, after = (batch.inputs * 0.376 + 0.305 for batch in (clean, poisoned))
    signs = (after - before).sum(dim=0).sign()
    torch.testing.assert_close(after, (before + 0.1 * signs).clamp(0, 1))
    assert 10 < (signs > 0).sum() < 54


def test_shift_moves_each_attackers_own_row():
    allies = torch.tensor([[1.0, -2], [0, 0]], dtype=torch.float64)
    view = View(setting(5, 2), 0, 1, allies[0], H, {}, allies)
    assert attack("shift", z=1.5).forge(view).tolist() == [[-0.5, -5], [-1.5, -3]]
    # The average gives way to any strength, so the search ends at its limit of 64 · 2^(31/32).
    torch.testing.assert_close(attack("optimal_shift").forge(view), allies - 125.257224 * torch.tensor([1.0, 2]))


def test_pair_pushes_all_attackers_but_the_last_along_the_diagonal():
    # The honest lengths are √5, √40 and 5. A push of length 2 · 5 in two coordinates is √50 in each.
    allies = torch.tensor([[1.0, -2], [0, 0], [3, 3]], dtype=torch.float64)
    rows = attack("pair", z=2).forge(View(setting(7, 3), 0, 1, allies[0], H, {}, allies))
    torch.testing.assert_close(allies - rows, torch.tensor([[50**0.5] * 2] * 2 + [[0, 0]], dtype=torch.float64))


def test_pair_keeps_its_honest_attacker_honest_when_another_is_absent():
    allies = torch.tensor([[1.0, -2], [3, 3]], dtype=torch.float64)
    view = View(setting(7, 3), 1, 1, allies[0], H, {}, allies, ranks=np.array([1, 2, 4, 5, 6]))
    assert (attack("pair").forge(view) != allies).tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("options", "direction"),
    [({}, (-1, -2)), ({"power": 0}, (-1, -1)), ({"power": 2}, (-1, -4)), ({"goal": "ascent"}, (-2, 8))],
)
def test_edge_pushes_toward_its_goal_by_a_power_of_each_deviation(options, direction):
    # The average gives way to any strength, so the search ends at its limit, in units of the deviation's length √5.
    push = 125.257224 * 5**0.5 * torch.tensor(direction, dtype=torch.float64) / math.hypot(*direction)
    torch.testing.assert_close(sent("edge", **options), H.mean(dim=0) + push, rtol=1e-6, atol=0)


def test_edge_stops_where_the_rule_would_drop_the_attacker():
    # cge keeps the 3 shortest of 4 rows, so (2, -4) - s (1, 2) is kept while 20 + 12 s + 5 s² <= 40: s <= 1.1324.
    assert 1.1324 / 2 ** (1 / 32) <= 2 - sent("edge", rule="cge")[0] <= 1.1324


def test_cheat_stays_within_the_tolerance_until_its_burst_ends_the_run():
    allies, run = torch.tensor([[3.0, 4], [0, 10]], dtype=torch.float64), replace(setting(5, 2), audit_tolerance=0.1)
    calm, burst = (
        attack("cheat", burst=3).forge(View(replace(run, steps=20), 0, step, allies[0], H, {}, allies))
        for step in (17, 18)
    )
    # Both push along (-1, -1) / √2: by 0.099 of the lengths 5 and 10, and then by 3 · √40.
    torch.testing.assert_close(allies - calm, torch.tensor([[0.495] * 2, [0.99] * 2], dtype=torch.float64) / 2**0.5)
    assert burst.tolist() == pytest.approx([-3 * 20**0.5] * 2)


def test_slow_flip_subtracts_its_running_mean():
    flip, state = attack("slow_flip", scale=4, rate=0.25), {}
    rows = [flip.deliver(Message("grad", step, {"row": torch.ones(1)}), state, None).tensors["row"] for step in (1, 2)]
    assert [row.item() for row in rows] == [0, -0.75]  # the mean is 1/4, and then 7/16
