"""Describes a plan's model, and writes that beside its weights."""

import shutil
from pathlib import Path
from typing import Any

from quorumsgd.compute.scoring import Binary, Classes
from quorumsgd.config.schema import Config
from quorumsgd.data.samples import Labelled
from quorumsgd.data.texts.coder import load_tokenizer
from quorumsgd.data.texts.forms import WORDS
from quorumsgd.models.gan import Gan
from quorumsgd.models.hugging_face_files import save_outline
from quorumsgd.plan.plan import Plan
from quorumsgd.record.layout import CARD_FILES
from quorumsgd.record.model_card import CODE, OUTLINE, TOKENIZER, ModelCard, Output
from quorumsgd.record.model_code import code_root, copy_code
from quorumsgd.system.files import writing

READING = ("label", "ignore", "decimal", "header", "missing", "standardise", "field", "special_tokens", "encoding")


def card_of(plan: Plan) -> ModelCard:
    config, data, learner = plan.config, plan.data, plan.learner
    root = code_root(config.model.name)
    return ModelCard(
        **facts_of(config),
        sizes=learner.sizes,
        classes=data.classes,
        output=_output(plan),
        classes_last=isinstance(learner.scoring, Classes) and learner.scoring.are_last,
        is_causal=data.is_causal,
        spreads=learner.calling.spreads,
        has_one_shape=isinstance(data.test, Labelled),
        preprocessing=data.preprocessing(),
        code_from=None if root is None else str(root),
        has_own_format=hasattr(learner.model, "save_pretrained"),
    )


def facts_of(config: Config) -> dict[str, Any]:
    """Return the part of a card that a resolved config gives."""
    return {
        "model": config.model.name,
        "options": dict(config.model.options),
        "seed": config.seed,
        "reading": {name: value for name, value in config.data.options.items() if name in READING},
        "batch": config.eval_batch or config.batch,
        "started_from_file": config.start_from is not None,
    }


def write_card(plan: Plan, folder: Path, site: int | None = None) -> ModelCard:
    """Write it with the files that it needs: the user's code, or a Hugging Face model's config, and a tokenizer."""
    card = card_of(plan).model_copy(update={"site": site})
    card.write(folder)
    draft = folder / f".{CARD_FILES}.partial"  # the job itself may read the files of an earlier run here
    with writing(folder / CARD_FILES):
        shutil.rmtree(draft, ignore_errors=True)
        if card.code_from is not None:
            copy_code(card.model, Path(card.code_from), draft / CODE)
        if card.has_own_format and ":" not in card.model:
            save_outline(plan.learner.model, draft / OUTLINE)
        if "tokenizer" in card.preprocessing:
            load_tokenizer(card.preprocessing["tokenizer"], takes_words=card.output == "tags").save_pretrained(
                draft / TOKENIZER
            )
        if draft.exists():
            shutil.rmtree(folder / CARD_FILES, ignore_errors=True)
            (draft / CARD_FILES).rename(folder / CARD_FILES)
            draft.rmdir()
    return card


def _output(plan: Plan) -> Output:
    scoring = plan.learner.scoring
    if isinstance(plan.learner.model, Gan):
        return "gan"
    if "kind" in plan.data.notes:
        return "tags" if plan.data.notes["kind"] == WORDS else "reply"
    if plan.data.is_causal:
        return "next token"
    if isinstance(scoring, Binary):
        return "binary logits" if scoring.takes_logits else "binary probabilities"
    if isinstance(scoring, Classes):
        return "probabilities" if scoring.are_probabilities else "logits"
    return "values"
