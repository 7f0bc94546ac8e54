"""A user's project: a package, a data file, an extra dependency, ignored files and secrets."""

import subprocess

from crossbeam.cluster.project import Project

INCLUDED_FILES = {
    "pyproject.toml": '[project]\nname = "lab"\nversion = "1"\ndependencies = ["crossbeam", "iniconfig"]\n',
    ".gitignore": "scratch/\n*.log\n!tracked.log\n",
    "configs/exp.py": """
from crossbeam import Config
from lab.task import Line
def get_config():
    config = Config(Line, steps=90, batch_size=8, log_every=1)
    config.checkpoint.every = 10
    return config
""",
    "src/lab/__init__.py": "",
    "src/lab/task.py": """
import time, crossbeam, iniconfig, numpy as np
from flax import nnx
class Line(crossbeam.Workload):
    def model(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)
    def train_data(self):
        slope = float(iniconfig.IniConfig("data/line.ini")["line"]["slope"])
        return {"x": np.arange(32.0)[:, None], "y": slope * np.arange(32.0)}
    def transform(self, example, rng, training):
        time.sleep(0.003)
        return example
    def loss(self, model, batch):
        return {"loss": (model(batch["x"])[:, 0] - batch["y"]) ** 2}
""",
    "data/line.ini": "[line]\nslope = 3\n",
    "tracked.log": "",
}
IGNORED_FILES = {
    "scratch/big.bin": "x",
    "data/old.log": "x",
    "env/pyvenv.cfg": "",
    "env/lib.py": "",
}
SECRET_FILES = {
    "secrets/db.yaml": "",
    ".env": "A=1",
    "keys/gcp-credentials.json": "{}",
    "notes.txt": "hf_" + "a" * 34,
}


def write_project(root, use_git=True):
    """Writes the project under `root`, and returns `root`. With git, only some files are tracked."""
    for name, text in (INCLUDED_FILES | IGNORED_FILES | SECRET_FILES).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if use_git:
        subprocess.run("git init -q && git add configs .env", shell=True, cwd=root, check=True)
    return root


def read_project(root, data_paths=()):
    """Returns the `Project` that a launch of the project at `root` would take."""
    return Project(root / "configs/exp.py", data_paths, str(root / "runs"))
