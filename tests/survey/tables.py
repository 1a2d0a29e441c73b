"""Small tables of several sites, and their survey."""

import numpy as np
import pandas as pd

from quorumsgd.config.load import load_config
from quorumsgd.plan.prepare import prepare
from quorumsgd.plan.survey import Pending, postponed


def parts(rng, count):
    """The hours of use alone tell how worn a part is."""
    hours = rng.uniform(0, 300, count).round(1)
    return pd.DataFrame(
        {
            "width": rng.normal(50, 5, count).round(1),
            "material": rng.choice(["brass", "steel"], count),
            "hours": hours,
            "label": np.array(["fine", "worn", "cracked"])[(hours // 100).astype(int).clip(max=2)],
        }
    )


def some_sites(sizes=(60, 60, 60), seed=0):
    rng = np.random.default_rng(seed)
    return [parts(rng, size) for size in sizes]


def job_on(folder, frames, f=0, **options):
    for rank, frame in enumerate(frames):
        frame.to_csv(folder / f"site-{rank}.csv", index=False)
    data = {"name": "csv", "path": f"{folder}/site-{{rank}}.csv", **options}
    return {"workers": len(frames), "f": f, "transport": "inprocess", "data": data}


def with_test(folder, job, frame):
    frame.to_csv(folder / "test.csv", index=False)
    return job | {"data": job["data"] | {"test": f"{folder}/test.csv"}}


def data_of(job):
    return prepare(load_config(job)).data


def survey_of(job):
    """Return it with the sites' true summaries, which are of all their rows."""
    try:
        prepare(load_config(job), conduct=postponed)
    except Pending as pending:
        return pending.survey, {rank: pending.survey.summary(rank, True) for rank in range(job["workers"])}
    raise AssertionError("the data is not private")
