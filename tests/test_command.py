"""`bnb-ops`, and the variable that switches a process tree."""

import pytest
import torch

from support import COMMAND, run_python

TREE = """
import multiprocessing, subprocess, sys

def say():
    import bitsandbytes
    print(bitsandbytes.nn.Linear4bit.__module__.partition(".")[0], flush=True)

if __name__ == "__main__":
    say()
    if sys.argv[1:] == ["--tree", "a b"]:
        worker = multiprocessing.get_context("spawn").Process(target=say)
        worker.start()
        worker.join()
        subprocess.run([sys.executable, "-m", "torch.distributed.run", "--standalone", __file__], check=True)
        sys.exit(7)
"""


def test_run_switches_every_process(tmp_path):
    (script := tmp_path / "tree.py").write_text(TREE)
    done = run_python(COMMAND, "run", script, "--tree", "a b", check=False)
    assert (done.returncode, done.stdout.split()) == (7, ["bnb_ops"] * 3), done.stderr


@pytest.mark.parametrize("value", ["1", "0", ""])
def test_the_variable_switches_without_importing_torch(value):
    script = """
        import sys
        print("bnb_ops_switch.alias" in sys.modules, "torch" in sys.modules)
    """
    assert run_python(script, BNB_OPS_ENABLE=value).stdout.split() == [str(value == "1"), "False"]


def test_info_checks_each_device(device):
    lines = run_python("import runpy; runpy.run_module('bnb_ops', run_name='__main__')", "info").stdout.splitlines()
    checked = [line for line in lines if line.startswith(device) and line.endswith("kernels, ok")]
    assert len(checked) == (torch.cuda.device_count() if device == "cuda" else 1)


def test_info_explains_a_failed_load():
    done = run_python(COMMAND, "info", check=False, BNB_OPS_CPU_LEVEL="sse9")
    assert done.returncode == 1
    assert "does not load" in done.stdout
    assert "sse9" in done.stdout
