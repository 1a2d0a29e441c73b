"""Writes made-up tables of fields into this folder: one for each of three uneven sites, and some new rows."""

import numpy as np
import pandas as pd

# For each crop, the usual rainfall in mm, temperature in °C, acidity as pH, and nitrogen in kg/ha.
CONDITIONS = {
    "wheat": (550, 14, 6.8, 110),
    "maize": (750, 20, 6.3, 150),
    "barley": (450, 11, 7.2, 80),
    "rice": (1300, 25, 5.8, 120),
}
SPREADS = (110, 2.5, 0.35, 25)
SOILS = ("clay", "loam", "sand")
# For each site, how many fields of each crop it has. Only the smallest grows rice.
FIELDS = {"site-0": (1200, 500, 700, 0), "site-1": (200, 500, 100, 0), "site-2": (80, 120, 20, 80), "new": (2, 1, 1, 2)}


def fields(counts: tuple[int, ...], rng: np.random.Generator) -> pd.DataFrame:
    crops = rng.permutation(np.repeat(list(CONDITIONS), counts))
    measured = rng.normal([CONDITIONS[crop] for crop in crops], SPREADS)
    table = pd.DataFrame(measured.round(1), columns=["rainfall", "temperature", "ph", "nitrogen"])
    return table.assign(soil=rng.choice(SOILS, len(crops)), crop=crops)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    for name, counts in FIELDS.items():
        table = fields(counts, generator)
        (table.drop(columns="crop") if name == "new" else table).to_csv(f"{name}.csv", index=False)
