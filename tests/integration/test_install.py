import os
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT
from support.runs import read_metrics
from support.tiny_configs import build_train_args

LIST_BUILD_CONTEXT = """
from crossbeam.cluster.container_image import create_build_context
from crossbeam.runtime.accelerators import ACCELERATORS
print(*create_build_context(ACCELERATORS["cpu"], [], []))
"""


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["wheel", "git"])
def test_installed_package_trains_from_a_recipe_name(tmp_path, text, distribution):
    def run_python(*args, env=None):
        argv = [sys.executable, *map(str, args)]
        return subprocess.check_output(argv, cwd=tmp_path, env=env, text=True)

    source = f"git+file://{ROOT}"
    if distribution == "wheel":
        run_python("-m", "pip", "-q", "wheel", "--no-deps", ROOT)
        (source,) = tmp_path.glob("*.whl")
    run_python("-m", "pip", "-q", "install", "--no-deps", "--target=site", source)

    # Dependencies come from this environment. -S disables its editable install of crossbeam.
    python_path = f"{tmp_path / 'site'}{os.pathsep}{sysconfig.get_path('purelib')}"
    env = os.environ | {"PYTHONPATH": python_path}
    run_python("-S", "site/bin/crossbeam", *build_train_args("run", text), env=env)
    assert read_metrics(tmp_path / "run")[-1]["step"] == 12
    if distribution == "wheel":  # A container image can be built without a checkout.
        paths = run_python("-S", "-c", LIST_BUILD_CONTEXT, env=env).split()
        assert {"crossbeam/configs/lm_tiny.py", "crossbeam/cluster/supervisor.py"} <= set(paths)
