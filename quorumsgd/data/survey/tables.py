"""A table at each site."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.data.cells import folded
from quorumsgd.data.own_files import path_of
from quorumsgd.data.samples import ArraySamples, Samples
from quorumsgd.data.sheet import Sheet
from quorumsgd.data.survey.agreement import Agreement, Disagreement
from quorumsgd.data.survey.columns import column_notes
from quorumsgd.data.survey.made_up import MADE_UP, made_up_inputs, made_up_targets
from quorumsgd.data.survey.site_files import SiteFiles, Trained
from quorumsgd.data.survey.sites import Summaries, target_scales
from quorumsgd.data.survey.summary import Name, Spread, Summary, spread_of, tallied, target_facts
from quorumsgd.data.table_reader import TableReader, samples_of
from quorumsgd.data.table_start import position_of
from quorumsgd.data.table_values import labels_in
from quorumsgd.data.target_moments import target_moments
from quorumsgd.errors import InputError, shown

FARTHEST_UNSURVEYED = 30  # a column's root mean square after scaling, beyond which training would go astray


@dataclass
class TableSites(SiteFiles[Sheet]):
    reader: TableReader

    def agree_by_test_set(self) -> Agreement:
        layout = self.reader.own_layout(self._central_content)
        table = layout.read(self._central_content)
        notes = self.reader.notes(layout, table, None)
        if "classes" in notes:
            return Agreement(classes=len(notes["classes"]), notes=notes)
        return Agreement(classes=None, notes=notes, target_moments=target_moments(samples_of(table, notes)))

    def agree(self, summaries: Summaries, f: int) -> Agreement:
        ignored = {name for summary in summaries.values() for name in summary.ignored}
        for name in self.reader.ignore:
            if name not in ignored:
                raise Disagreement(f"data: no site has the column {shown(name)}. Mend it in data.ignore.")
        return super().agree(summaries, f)

    def _read(self, path: Path, is_test: bool) -> Sheet:
        return self.reader.sheet(path)

    def _summarise(self, content: Sheet, trained: Trained) -> Summary:
        reader = self._reader_of(content)
        layout = reader.own_layout(content)
        table = layout.read(content)
        rows, names = trained(len(table.inputs)), reader.class_names(table)
        labels = set(table.labels) - {None}
        if names is None and len(labels) == 1 and isinstance(labels.pop(), str):
            names = table.class_names(None)  # under a regression's loss, one of a yes and a no
        columns: dict[str, Spread | list[Name] | None] = {}
        places = {name: place for place, name in enumerate(layout.sources)}
        for name in layout.features:
            if name in layout.categories:
                columns[name] = list(layout.categories[name])
            else:
                columns[name] = spread_of(table.inputs[rows, places[name]], reader.missing == "median")
        targets = table.targets(names)[rows]
        facts = target_facts(targets[:, None]) if names is None else {"labels": tallied(names, targets)}
        return Summary(samples=len(rows), columns=columns, ignored=reader.ignore, spellings=table.spellings, **facts)

    def _reader_of(self, sheet: Sheet) -> TableReader:
        """A column may be in `ignore` because only some sites have it."""
        width = len(sheet.header)
        present = [name for name in self.reader.ignore if sheet.has(name) or position_of(name, width) is not None]
        return replace(self.reader, ignore=present)

    def _labels(self, content: Sheet) -> Collection[Name]:
        if self.reader.classes is not None:
            return ()
        labels = labels_in(content, self.reader.label, self.reader.decimal)
        return [label for label in labels if isinstance(label, str) or not self.regression]

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        notes = column_notes(summaries, f, self.reader.missing, self.reader.standardise)
        if names is None:
            if not self.reader.standardise_targets:
                return {"classes": None, "notes": notes}
            scale = target_scales(summaries, f)[0]
            notes |= {"target_mean": scale.mean, "target_std": scale.std or 1.0}
            return {"classes": None, "notes": notes, "target_moments": {"mean": [0.0], "std": [1.0]}}
        if self.regression and len(names) != 2:
            raise Disagreement(
                f"data: the loss takes numbers, and the sites have the labels {shown(names)}. Mend them."
            )
        names = names if self.reader.classes is None else list(range(self.reader.classes))
        spellings = agreed_spellings(summaries, names)
        notes |= {"classes": names} | ({"spellings": spellings} if spellings else {})
        return {"classes": len(names), "notes": notes}

    def _samples(self, content: Sheet, agreement: Agreement) -> ArraySamples:
        for name in agreement.notes["features"] if agreement.sites else ():
            if not content.has(name):
                raise InputError(
                    f"data: {content.path} has no column {shown(name)}, which the sites have agreed on. "
                    "Add or rename it, or start a new run with it in data.ignore."
                )
        return self.reader.samples(content, agreement.notes)

    def _own(self, rank: int, agreement: Agreement, has_central_test: bool) -> tuple[Samples, Samples | None]:
        parts = super()._own(rank, agreement, has_central_test)
        if self.reader.standardise and agreement.sites is not None and rank not in agreement.sites:
            self._check_scale(parts[0], agreement, path_of(self.path, rank))
        return parts

    def _check_scale(self, samples: Samples, agreement: Agreement, path: Path) -> None:
        """For a site that has had no say in the scaling."""
        inputs = samples.batch(np.arange(len(samples))).inputs.double()
        size, place = inputs.square().mean(dim=0).sqrt().max(dim=0)
        if size <= FARTHEST_UNSURVEYED:
            return
        name = self.reader.layout(agreement.notes).sources[int(place)]
        source, fix = "the other sites", "start a new run with this site there from the start"
        if not agreement.sites:
            source, fix = "the central test file", "give that file rows like the sites'"
        raise InputError(
            f"data: the column {shown(name)} of {path} is about {size:,.0f} in size after the scaling, which comes "
            f"from {source}.\nCheck its units, or {fix}."
        )

    def _made_up(self, agreement: Agreement) -> Samples:
        inputs = made_up_inputs((MADE_UP, len(agreement.notes["mean"])), np.float32)
        return ArraySamples(inputs, made_up_targets((MADE_UP,), agreement, agreement.classes is not None))


def agreed_spellings(summaries: Summaries, names: list[Name]) -> dict[str, str]:
    """Spell a class as most of the sites that have it do."""
    votes = {name: Counter[str]() for name in names if isinstance(name, str)}
    for summary in summaries.values():
        for name in {name for name, _ in summary.labels or () if isinstance(name, str) and name in votes}:
            spelling = summary.spellings.get(name, name)
            if folded(spelling) == folded(name) and spelling.isprintable():
                votes[name][spelling] += 1
    commonest = {name: counts.most_common(1)[0][0] for name, counts in votes.items() if counts}
    return {name: spelling for name, spelling in commonest.items() if spelling != name}
