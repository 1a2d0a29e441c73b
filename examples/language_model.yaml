# A LoRA adapter teaches distilgpt2 the style of a licence, while one of five workers attacks.
# It needs the extra `text`. Debian and Ubuntu have this file; any text of some pages will do.
model: {name: hugging_face, id: distilbert/distilgpt2, lora: 8}
data: {name: text, path: /usr/share/common-licenses/GPL-3, tokenizer: distilbert/distilgpt2, length: 32}
workers: 5
f: 1
attack: reverse
batch: 2
steps: 60
optimizer: {name: adamw, lr: 1e-3}
schedule: cosine
metrics: [perplexity]
eval_every: 20
