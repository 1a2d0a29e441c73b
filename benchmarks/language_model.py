"""The examples with Hugging Face models. Name some of: text chat."""

import math
import sys
import tempfile
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

from benchmarks.table import Table
from quorumsgd import load, run
from quorumsgd.config.load import load_config
from quorumsgd.data.samples import in_order
from quorumsgd.inference.export import export
from quorumsgd.launch.stored_model import find_model
from quorumsgd.plan.prepare import prepare

EXAMPLE, CHAT = Path("examples/language_model.yaml"), Path("examples/chat/job.yaml")
QUESTION = "Does my ivy need a lot of water?"  # the data has no such wording


def perplexity(out: Path, *overrides: str) -> float:
    return run(load_config(EXAMPLE, overrides), out).get("perplexity") or math.inf


def text() -> int:
    """Clean, and under attack with the average and with scaled_caf. Then peft's view."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clean = perplexity(folder / "clean", "attack=none", "rule=average", "f=0")
        averaged = perplexity(folder / "average", "rule=average")
        defended = perplexity(folder / "defended", "rule=scaled_caf")
        export(find_model(folder / "defended", best=False, step=None), folder / "adapter", [])
        megabytes = (folder / "adapter/adapter_model.safetensors").stat().st_size / 1e6
        model = AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    tokens = torch.cat([batch.inputs for batch in in_order(prepare(load_config(EXAMPLE)).data.test)])
    with torch.no_grad():
        exported = model(tokens, labels=tokens).loss.exp().item()
        with model.disable_adapter():
            untrained = model(tokens, labels=tokens).loss.exp().item()
    table = Table("model", "perplexity", "over the clean run's")
    table.row("before training", f"{untrained:.1f}", f"{untrained / clean:.3f}")
    table.row("`average`, no attack", f"{clean:.1f}", "")
    table.row("`average`, one attacker", f"{averaged:.3g}", table.against(averaged / clean, 2, at_least=True))
    table.row("`scaled_caf`, one attacker", f"{defended:.1f}", table.against(defended / clean, 1.03, digits=3))
    table.row(
        f"its export of {megabytes:.1f} MB in peft", f"{exported:.1f}", table.against(exported / clean, 1.03, digits=3)
    )
    return table.missed + (not math.isclose(exported, defended, rel_tol=1e-3))


def chat() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        summary = run(load_config(CHAT), folder / "run")
        export(find_model(folder / "run", best=False, step=None), folder / "adapter", [])
        (reply,) = load(folder / "adapter").predict(QUESTION)
    before, after = summary["initial"]["test_loss"], summary["test_loss"]
    table = Table("loss on held-out replies", "after training", "ratio", QUESTION)
    table.row(f"{before:.2f}", f"{after:.2f}", table.against(after / before, 0.5), reply)
    return table.missed


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (text, chat)}
    raise SystemExit(sum(measures[name]() for name in sys.argv[1:] or measures))
