import pytest
from support.launches import plan_launch, run_dry_launch

from crossbeam import InputError

BUCKET_WORKDIR = "--workdir=gs://bucket/run"
BUCKET_DATA = "--config.data.train=gs://bucket/text"
VERTEX = ["--backend=vertex", BUCKET_WORKDIR, BUCKET_DATA]
KUBERNETES = ["--backend=kubernetes", BUCKET_WORKDIR, BUCKET_DATA]
OVERSIZED_SWEEP = [
    f"--sweep={name}={','.join(map(str, range(1, 30)))}" for name in ("seed", "steps", "log_every")
]


def test_default_host_request_scales_with_chip_count(text, tmp_path):
    plan = plan_launch(tmp_path, text, "--backend=slurm", "--accelerator=h100:4")
    assert plan["cpus_per_host"] == 96
    assert plan["ram_gib_per_host"] == 800


def test_per_accelerator_flags_override_default_request(text, tmp_path):
    flags = ["--accelerator=h100:4", "--cpu_per_accelerator=3", "--ram_per_accelerator=10"]
    (unit,) = plan_launch(tmp_path, text, "--backend=slurm", *flags)["units"]
    assert "--cpus-per-task=3\n" in unit["job"]
    assert "--mem-per-gpu=10240M\n" in unit["job"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([*VERTEX, "--accelerator=h100:3"], "use 2 or 4"),
        ([*VERTEX, "--accelerator=h200:4"], "use 8"),
        ([*VERTEX, "--accelerator=v5p:4"], "lists no v5p"),
        ([*VERTEX, "--accelerator=v5e:4", "--hosts=2", "--spot"], "no spot TPU"),
        ([*VERTEX, "--accelerator=a100:2", "--ram_per_accelerator=99"], "--ram_per_accelerator=85"),
        ([*KUBERNETES, "--node_selector=big"], "LABEL=VALUE"),
        ([*KUBERNETES, "--accelerator=v5e:4", "--hosts=3"], "--hosts=2 or 4"),
        (["--backend=vertex"], "the workdir path .* is not on storage that a Vertex job can use"),
        (["--backend=kubernetes", BUCKET_WORKDIR], "the data path .* is not on storage that pods"),
        (["--accelerator=h1000"], "did you mean h100"),
        (["--config.data.train=absent.txt"], "no such file"),
        (["--sweep=optimizer.lr=1,-1"], "optimizer.lr=-1.*at least 0"),
        (["--sweep=optimizer.lr=1,1.0"], "twice"),
        (["--sweep=batch_size=8,6", "--accelerator=h100:4"], "batch_size=6.*is not divisible"),
        (["--sweep=model.width=16,16384", "--accelerator=t4"], "model.width=16384 needs about"),
        (OVERSIZED_SWEEP, "the limit is"),
    ],
)
def test_invalid_launch_is_rejected_with_a_remedy(text, tmp_path, flags, expected_message):
    with pytest.raises(InputError, match=expected_message):
        plan_launch(tmp_path, text, *flags)


@pytest.fixture(scope="module")
def standalone_config_plan(tmp_path_factory):
    """The plan for a config file that defines a sweep, and is in no project."""
    directory = tmp_path_factory.mktemp("standalone")
    (directory / "my_settings.py").write_text("STEPS = 3")
    (directory / "unused.py").write_text("TOKEN = 'secret'")
    (directory / "recipe.py").write_text(
        "import my_settings\n"
        "from support.toy_workloads import make_toy_config\n"
        "def get_config(): return make_toy_config(steps=my_settings.STEPS)\n"
        "def get_sweep(): return [{'seed': 1}, {'optimizer.milestones': (2, 3)}]"
    )
    return run_dry_launch("launch", f"--config={directory}/recipe.py", f"--workdir={directory}/run")


def test_get_sweep_defines_the_units(standalone_config_plan):
    actual = [unit["flags"] for unit in standalone_config_plan["units"]]
    assert actual == [["--config.seed=1"], ["--config.optimizer.milestones=(2, 3)"]]


def test_snapshot_without_project_has_only_imported_modules(standalone_config_plan):
    assert standalone_config_plan["project"].startswith("2 file(s)")
