"""Fine-tunes the last layer of a small pretrained text model from Hugging Face. It needs the `text` extra.

The sentences are made from a template, and the test ones use adjectives that training never sees.
"""

from itertools import product

from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "concert", "book", "journey", "lecture", "game"]
GOOD = ["great", "lovely", "superb", "delightful", "excellent", "enjoyable", "wonderful", "brilliant", "fantastic"]
BAD = ["awful", "boring", "poor", "horrible", "dull", "unpleasant", "terrible", "dreadful", "disappointing"]


def classifier(classes: int, checkpoint: str = CHECKPOINT) -> nn.Module:
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=classes)
    model.base_model.embeddings.requires_grad_(False)  # frozen parameters never travel
    model.base_model.encoder.layer[:-1].requires_grad_(False)
    return model


def reviews(checkpoint: str = CHECKPOINT) -> tuple[list[dict], list[dict]]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def samples(words: slice) -> list[dict]:
        made = []
        for thing, (label, adjectives) in product(THINGS, enumerate([BAD, GOOD])):
            for adjective in adjectives[words]:
                tokens = tokenizer(
                    f"The {thing} was {adjective}.", padding="max_length", max_length=10, return_tensors="pt"
                )
                made.append({name: values[0] for name, values in tokens.items()} | {"labels": label})
        return made

    return samples(slice(0, 6)), samples(slice(6, None))
