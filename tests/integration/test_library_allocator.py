"""Only the commands, and not the Python API, may change glibc's allocator settings."""

import subprocess
import sys

from support import ROOT

SCRIPT = """
import sys
import crossbeam, numpy, psutil
from support.toy_workloads import make_toy_config

crossbeam.train(make_toy_config(steps=1), sys.argv[1])
initial_rss = psutil.Process().memory_info().rss
numpy.ones(2**26)  # This allocates 512 MiB, and frees it at once.
print(psutil.Process().memory_info().rss - initial_rss)
"""


def test_freed_memory_is_released_after_training_from_python(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], cwd=ROOT / "tests")
    assert int(output) < 2**26
