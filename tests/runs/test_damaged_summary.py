"""`evaluate` and `export` begin by finding the model, for which they read the summary."""

import pytest

from quorumsgd.errors import InputError
from quorumsgd.launch.stored_model import find_model


@pytest.mark.parametrize("text", ["{", "[]", "{}"])
def test_a_damaged_summary_is_named_with_its_fix(tmp_path, text):
    (tmp_path / "config.yaml").write_text("workers: 1\n")
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(InputError, match=r"summary\.json is damaged .* Resume the run"):
        find_model(tmp_path, best=False, step=None)
