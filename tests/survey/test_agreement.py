"""What the sites agree on: that of the pooled rows with f = 0, and something close to it despite f liars."""

import json

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from torch import nn

from quorumsgd.config.load import load_config
from quorumsgd.data.survey.claims import WIDEST, pooled_scale
from quorumsgd.data.survey.summary import Spread, Summary
from quorumsgd.data.table_values import scaled
from quorumsgd.errors import InputError
from quorumsgd.launch.local import prepare_local
from quorumsgd.launch.survey_desk import plan_of_summaries
from quorumsgd.launch.survey_messages import Told
from tests.data.files import everything
from tests.survey.tables import data_of, job_on, some_sites, survey_of, with_test


def spread(mean, std):
    return Spread(known=1.0, mean=float(mean), std=float(std))


@pytest.mark.parametrize("seed", range(3))
def test_with_f_0_the_agreement_is_that_of_the_pooled_rows(tmp_path, seed):
    frames, rng = some_sites((200, 31, 8), seed), np.random.default_rng(seed)
    frames[1]["width"] *= 1000
    frames[2] = frames[2].assign(material="nylon", label="Melted")[["label", "hours", "material", "width"]]
    frames[0].loc[rng.choice(200, 50), "hours"] = np.nan
    pooled = pd.concat(frames)
    notes = data_of(with_test(tmp_path, job_on(tmp_path, frames, missing="mean"), frames[1])).notes
    hours = pooled.hours.fillna(pooled.hours.mean())
    assert notes["features"] == ["width", "material", "hours"]
    assert notes["categories"] == {"material": ["brass", "nylon", "steel"]}
    assert notes["classes"] == ["cracked", "fine", "melted", "worn"] and notes["spellings"] == {"melted": "Melted"}
    assert notes["mean"] == pytest.approx([pooled.width.mean(), 0, 0, 0, hours.mean()])
    assert notes["std"] == pytest.approx([pooled.width.std(ddof=0), 1, 1, 1, hours.std(ddof=0)])
    assert notes["fill"][-1] == pytest.approx(pooled.hours.mean()) and "squashed" not in notes


def test_a_median_for_the_gaps_is_near_the_pooled_one(tmp_path):
    frames, rng = some_sites((400, 100, 50)), np.random.default_rng(0)
    for rank, frame in enumerate(frames):
        frame["hours"] = rng.lognormal(rank, 1, len(frame))
        frame.loc[::7, "hours"] = np.nan
    survey, summaries = survey_of(job_on(tmp_path, frames, missing="median"))
    hours, notes = pd.concat(frames).hours.dropna(), survey.agree(summaries).notes
    assert (hours < notes["fill"][-1]).mean() == pytest.approx(0.5, abs=0.03)
    assert notes["std"][-1] == pytest.approx(pd.concat(frames).hours.fillna(notes["fill"][-1]).std(ddof=0))


def test_a_regressions_targets_get_the_pooled_moments(tmp_path):
    frames = [frame.assign(label=frame.hours * 100 * (rank + 1)) for rank, frame in enumerate(some_sites((90, 30, 9)))]
    job, prices = with_test(tmp_path, job_on(tmp_path, frames), frames[2]) | {"loss": "mse"}, pd.concat(frames).label
    scale = prepare_local(load_config(job)).config.scale_targets
    assert [*scale.mean, *scale.std] == pytest.approx([prices.mean(), prices.std(ddof=0)], rel=1e-5)


def test_sites_with_only_a_yes_or_only_a_no_share_two_classes_under_mse(tmp_path):
    frames = [frame.assign(label=word) for frame, word in zip(some_sites(), ("yes", "no", "no"), strict=True)]
    job = job_on(tmp_path, frames) | {"loss": "mse", "model": nn.Linear(4, 1)}
    assert data_of(job).notes["classes"] == ["no", "yes"]


def test_what_only_one_site_has_survives_f_1(tmp_path):
    frames = [frame.assign(dose=0.1) for frame in some_sites((60,) * 5)]
    frames[3]["dose"] = np.linspace(0, 500, 60)
    frames[3].loc[:9, ["material", "label"]] = "nylon", "melted"
    survey, summaries = survey_of(job_on(tmp_path, frames, f=1))
    notes = survey.agree(summaries).notes
    assert "melted" in notes["classes"] and "nylon" in notes["categories"]["material"]
    assert notes["std"][-1] == pytest.approx(pd.concat(frames).dose.std(ddof=0)) and "squashed" not in notes


def test_a_site_with_other_units_keeps_its_order_and_leaves_the_others_their_scale(tmp_path, caplog):
    frames = some_sites((60,) * 5)
    frames[0]["hours"] *= 3600
    data = data_of(with_test(tmp_path, job_on(tmp_path, frames, f=1), frames[1]))
    usual, seconds = (everything(data.private(rank)).inputs[:, -1].numpy() for rank in (1, 0))
    assert usual.std() == pytest.approx(1, abs=0.15) and np.abs(seconds).max() <= 13
    assert (np.diff(seconds[frames[0].hours.argsort()]) >= 0).all() and len(set(seconds)) > 50
    assert "the values of worker 0 in the column 'hours' lie far" in caplog.text


def test_far_values_grow_with_their_logarithm():
    notes = {"mean": [10, 10], "std": [2, 2], "squashed": [1]}
    values = np.array([[14, 14], [10 - 2 * (2 + np.e), 10 - 2 * (2 + np.e)], [1e30, 1e30]])
    assert scaled(values, notes)[:, 1].tolist() == pytest.approx([2, -4, 13])  # 3 + log(1 + (e - 1)), and the limit
    assert scaled(values, notes)[1, 0] == pytest.approx(-2 - np.e)


def test_whatever_f_liars_claim_the_honest_values_stay_of_a_size_to_train_on():
    rng = np.random.default_rng(0)
    for _ in range(500):
        f = int(rng.integers(1, 4))
        honest = [spread(rng.normal(100, 3), rng.uniform(8, 12)) for _ in range(f + int(rng.integers(1, 5)))]
        sizes = 10.0 ** rng.uniform(*rng.choice([(-30, 30), (0, 3)]), (f, 2))
        lies = [spread(rng.choice([0, 100]) + rng.choice([-1, 1]) * mean, rng.choice([0, std])) for mean, std in sizes]
        counts = [int(10 ** rng.uniform(0, 15)) for _ in lies] + rng.integers(50, 100, len(honest)).tolist()
        scale = pooled_scale(dict(enumerate(lies + honest)), dict(enumerate(counts)), f)
        assert 3 < scale.std < WIDEST * 16 and abs(scale.mean - 100) < 3 * scale.std


def lie(summary, **changes):
    return Summary.model_validate_json(json.dumps(summary.model_dump() | changes))


def absurd_columns(summary, mean, std):
    return summary.model_dump()["columns"] | dict.fromkeys(("width", "hours"), spread(mean, std).model_dump())


@pytest.mark.parametrize(
    "changes",
    [
        lambda own: {"columns": absurd_columns(own, 1e30, 0), "samples": 10**15},
        lambda own: {"columns": absurd_columns(own, 100, 1e30), "samples": 10**15},
        lambda own: {"labels": [[f"class {number}", 10**9] for number in range(20_000)]},
        lambda own: {"labels": None, "targets": [spread(0, 1).model_dump()]},
        lambda own: {"columns": own.model_dump()["columns"] | {"material": list(map(str, range(20_000)))}},
        lambda own: {"columns": {"label": ["fine"], "width": ["wide"], "secret": None}},
        lambda own: {"columns": {}, "labels": [], "has_tests": True, "samples": None},
        lambda own: {"form": "something else"},
    ],
)
def test_a_liar_changes_nothing_that_the_honest_sites_agree_on(tmp_path, changes):
    frames = some_sites()
    survey, summaries = survey_of(job_on(tmp_path, frames, f=1))
    agreed, honest = survey.agree(summaries | {0: lie(summaries[0], **changes(summaries[0]))}), pd.concat(frames[1:])
    assert agreed.notes["features"] == ["width", "material", "hours"] and not agreed.has_own_tests
    assert agreed.notes["classes"] == ["cracked", "fine", "worn"]
    assert agreed.notes["categories"] == {"material": ["brass", "steel"]}
    assert agreed.notes["mean"][::3] == pytest.approx([honest.width.mean(), honest.hours.mean()], rel=0.1)
    assert agreed.notes["std"][::3] == pytest.approx([honest.width.std(), honest.hours.std()], rel=0.1)


@pytest.mark.parametrize(
    "changes",
    [
        {"samples": 0},
        {"samples": 1.5},
        {"labels": [["fine", -1]]},
        {"labels": [[["fine"], 1]]},
        {"labels": [["x" * 1001, 1]]},
        {"columns": {"width": {"known": 1.0, "mean": float("nan"), "std": 1.0}}},
        {"columns": {"width": {"known": 1.0, "mean": 0.0, "std": -1.0}}},
        {"columns": {"width": {"known": 0.0, "mean": 1e300, "std": 1.0}}},
        {"rows": []},
    ],
)
def test_a_summary_out_of_bounds_is_none(changes):
    with pytest.raises(ValidationError):
        lie(Summary(samples=1), **changes)


def test_a_made_up_class_that_would_not_fit_the_loss_is_left_out(tmp_path, caplog):
    frames = [frame[frame.label != "cracked"] for frame in some_sites()]
    job = job_on(tmp_path, frames, f=1) | {"loss": "torch.nn:BCEWithLogitsLoss"}
    survey, summaries = survey_of(job)
    summaries[1] = lie(summaries[1], labels=[["fine", 9], ["bogus", 9]])
    assert plan_of_summaries(load_config(job), survey, summaries).data.notes["classes"] == ["fine", "worn"]
    assert "that only worker 1 has named are left out" in caplog.text


def test_a_site_is_told_no_counts(tmp_path):
    frames = some_sites((1237, 773, 419))
    plan = prepare_local(load_config(with_test(tmp_path, job_on(tmp_path, frames), frames[0])))
    assert [counts.samples for counts in plan.data.agreement.counts.values()] == [1237, 773, 419]
    assert plan.data.agreement.counts[2].classes == frames[2].label.value_counts().sort_index().tolist()
    assert Told.model_validate(Told.description_of(plan)).agreement.counts == {}


@pytest.mark.parametrize(
    ("f", "change", "options", "message"),
    [
        (0, {"hours": None}, {}, "worker 2 lacks the column 'hours', which that of workers 0, 1 has"),
        (1, {"hours": None}, {}, "site-2.csv has no column 'hours', which the sites have agreed on"),
        (0, {"hours": "many"}, {}, "'hours' has numbers at worker 0, but words at worker 2"),
        (1, {"hours": "many"}, {}, "line 2 of .*site-2.csv has 'many' in the column 'hours'"),
        (0, {}, {"ignore": "hour"}, "no site has the column 'hour'"),
        (0, {"label": "x" * 2000}, {}, "the summary of worker 2 is unfit at 'labels"),
        (0, {}, {"test": "absent.csv"}, "absent.csv: it does not exist. Mend data.test, or remove it"),
        (0, {}, {"test": "absent-{rank}.csv"}, "absent-0.csv"),
    ],
)
def test_a_site_that_does_not_fit_is_told_why(tmp_path, f, change, options, message):
    frames = some_sites()
    frames[2] = frames[2].assign(**change).dropna(axis=1)
    with pytest.raises(InputError, match=message):
        prepare_local(load_config(job_on(tmp_path, frames, f, **options)))


def test_a_column_of_one_site_may_be_ignored_and_headings_may_differ_in_case(tmp_path):
    frames = some_sites()
    frames[0] = frames[0].assign(patient=range(60)).rename(columns=str.upper)
    assert data_of(job_on(tmp_path, frames, ignore="patient")).notes["features"] == ["width", "material", "hours"]
