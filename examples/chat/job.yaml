# A small instruction model learns a plant shop's way of answering, while one of three workers attacks.
# It needs the extra `text`.
model: {name: hugging_face, id: HuggingFaceTB/SmolLM2-135M-Instruct, lora: 8}
data: {name: text, path: plants.jsonl}
workers: 3
f: 1
attack: reverse
batch: 2
epochs: 5
