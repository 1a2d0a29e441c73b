"""Reads the facts of a Hugging Face model, whoever has built it."""

from typing import Any

from quorumsgd.data.pretrained import Head, Pretrained

HEADS: dict[str, Head] = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "token_classification",
}


def is_from_transformers(model: Any) -> bool:
    return hasattr(model, "can_generate") and hasattr(model, "config")


def is_causal_model(model: Any) -> bool:
    """Whether it predicts the next token of its input."""
    return is_from_transformers(model) and bool(model.can_generate()) and not model.config.is_encoder_decoder


def is_encoder_decoder(model: Any) -> bool:
    """Whether it writes one text for another. A classifier with both parts does not."""
    return is_from_transformers(model) and bool(model.can_generate()) and bool(model.config.is_encoder_decoder)


def facts_of_model(model: Any) -> Pretrained | None:
    if not is_from_transformers(model):
        return None
    inner = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
    return facts_of_config(model.config, [kind.__name__ for kind in type(inner).__mro__])


def facts_of_config(config: Any, architectures: list[str]) -> Pretrained:
    head = next((head for end, head in HEADS.items() if any(name.endswith(end) for name in architectures)), None)
    text = config.get_text_config()
    padding = getattr(text, "pad_token_id", None)
    return Pretrained(
        source=config.name_or_path or None,
        head=head,
        classes=tuple(str(name) for _, name in sorted(config.id2label.items())) if head else (),
        pad_token_id=padding if isinstance(padding, int) and padding >= 0 else None,
        positions=max(getattr(text, "max_position_embeddings", None) or 0, 0) or None,
        is_encoder_decoder=bool(config.is_encoder_decoder),
        has_auxiliary_loss=bool(getattr(text, "output_router_logits", False)),
    )
