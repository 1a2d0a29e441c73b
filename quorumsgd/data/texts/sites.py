"""Texts that stay at their sites."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quorumsgd.data.samples import IGNORED, Data, Divisible, Samples
from quorumsgd.data.survey.agreement import Agreement, Disagreement
from quorumsgd.data.survey.made_up import MADE_UP, made_up_targets
from quorumsgd.data.survey.site_files import SiteFiles, Trained
from quorumsgd.data.survey.sites import Summaries
from quorumsgd.data.survey.summary import Name, Summary, tallied
from quorumsgd.data.survey.tables import agreed_spellings
from quorumsgd.data.texts.corpus import Corpus, Runs
from quorumsgd.data.texts.forms import KINDS, LABELLED, RUNNING, WORDS
from quorumsgd.data.texts.labels import class_names, spellings_of
from quorumsgd.data.texts.reader import TextReader, class_numbers
from quorumsgd.data.texts.samples import Blocks, Documents


@dataclass
class TextSites(SiteFiles[Corpus]):
    reader: TextReader

    def _read(self, path: Path, is_test: bool) -> Corpus:
        corpus = self.reader.read(path)
        if not is_test:
            self.reader.check_are_classes(corpus)
        return corpus

    def _summarise(self, content: Corpus, trained: Trained) -> Summary:
        rows, names = trained(self.reader.count(content)), class_names(content.labels)
        form = f"{content.kind} in a vocabulary of {len(self.reader.coder(content.kind).tokenizer)} tokens"
        labels = None
        if names:
            is_trained = np.isin(np.arange(content.size), rows).repeat(np.diff(content.answers.starts))
            answers = content.answers.values[is_trained]
            labels = tallied(names, class_numbers(content, names)[answers[answers != IGNORED]])
        return Summary(samples=len(rows), labels=labels, spellings=spellings_of(content.labels), form=form)

    def _labels(self, content: Corpus) -> Collection[Name]:
        return class_names(content.labels)

    def _terms(self, summaries: Summaries, f: int, names: list[Name] | None) -> dict[str, Any]:
        labels = [name for name in names or () if not isinstance(name, float)]
        kind = _kind_of(next(iter(summaries.values())).form)
        notes = self.reader.notes(kind, labels, agreed_spellings(summaries, names or []))
        return {"classes": len(notes.get("classes", ())) or notes["vocabulary"], "notes": notes}

    def _samples(self, content: Corpus, agreement: Agreement) -> Divisible:
        kind = _agreed_kind(agreement)
        content = content if content.kind == kind else self.reader.read(content.path, kind)
        return self.reader.samples(content, agreement.notes.get("classes", []))

    def _made_up(self, agreement: Agreement) -> Samples:
        kind, names = _agreed_kind(agreement), agreement.notes.get("classes", [])
        coder, rng = self.reader.coder(kind), np.random.default_rng(0)
        if kind == RUNNING:
            return Blocks(rng.integers(len(coder.tokenizer), size=(MADE_UP, coder.length), dtype=np.int32))
        tokens = Runs.of(coder.whole(["A made-up text."] * MADE_UP))
        if kind == LABELLED:
            return Documents(tokens, made_up_targets([MADE_UP], agreement, are_whole=True), coder.padding)
        answers = tokens._replace(values=rng.integers(agreement.classes or 1, size=len(tokens.values), dtype=np.int32))
        if kind != WORDS:
            answers.values[answers.starts[1:] - 1] = IGNORED
        return self.reader.samples(Corpus(self.path, kind, tokens, answers, dict.fromkeys(names, 1), 0, 0), names)

    def _finished(self, data: Data) -> Data:
        """Each host finds the tokenizer in a place of its own."""
        assert data.agreement is not None
        notes = {"tokenizer": self.reader.tokenizer, **data.notes}
        return replace(data, notes=notes, is_causal=self.reader.is_causal(_agreed_kind(data.agreement)))


def _agreed_kind(agreement: Agreement) -> str:
    """The terms of a run on shared data have only its notes."""
    if agreement.form:
        return _kind_of(agreement.form)
    return _kind_of(agreement.notes.get("kind") or (LABELLED if "classes" in agreement.notes else RUNNING))


def _kind_of(form: str) -> str:
    kind = form.partition(" in a vocabulary")[0]
    if kind not in KINDS:
        raise Disagreement("data: the sites have no texts of a known form. Give all of them the same config.")
    return kind
