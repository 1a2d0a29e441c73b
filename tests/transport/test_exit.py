import subprocess
import sys

# Exit handlers run last in, first out, so this one sees what the interpreter's last collection will.
SCRIPT = """
import atexit, gc
from quorumsgd.cli import main
atexit.register(lambda: print("frozen:", gc.get_freeze_count()))
raise SystemExit(main(["run", "--set", "workers=1", "--set", "steps=1", "--out", "out"]))
"""


def test_a_run_ends_with_no_frozen_object_for_a_library_to_report_as_a_leak(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.endswith("frozen: 0\n") and "leaked" not in result.stderr
