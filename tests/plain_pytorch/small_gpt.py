"""A small GPT-2 with random weights, in a folder with its tokenizer and a text."""

from pathlib import Path

import torch

from tests.plain_pytorch.jobs import WHOLE_SET

WORDS = ["the", "film", "was", "good", "bad", "and", "a", "meal", "very", "not"]
SENTENCES = [" ".join(WORDS[(at * step) % 10] for at in range(8)) for step in range(1, 9)]


def write_small_gpt(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*WORDS, "<end>"])}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": 11, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 10, "eos_token_id": 10}
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet)).save_pretrained(folder)
    (folder / "corpus.txt").write_text("\n".join(SENTENCES))
    return str(folder)


def job_on(small, file="corpus.txt", **model):
    path = Path(small, file)
    data = {"name": "text", "path": path, "test": path, "tokenizer": small, "length": 8}
    model = {"name": "hugging_face", "id": small, **model}
    return WHOLE_SET | {"model": model, "data": data, "batch": 4, "optimizer": "sgd"}
