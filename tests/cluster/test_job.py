from crossbeam.cluster.job import Job

# The argument of a job that an earlier crossbeam submitted, which may still be queued.
STORED_JSON = (
    '{"launch": "1", "backend": "slurm", "workdir": "/runs/a/logs/eval", "config": "exp.py", '
    r'"flags": ["--config.data.text=\u0024HOME"], "project": {"archive": "/runs/.projects/0.zip", '
    '"imports": ["src"], "folder": ".", "origin": "/lab", "links": []}, "hosts": 2, '
    '"env": {"JAX_PLATFORMS": "cpu"}, "command": "eval", "target": "/runs/a", '
    '"data": {"data.train": "@project/a.txt"}}'
)


def test_from_json_maps_stored_keys_to_fields():
    job = Job.from_json(STORED_JSON)
    assert job.launch_id == "1"
    assert job.flags == ["--config.data.text=$HOME"]
    assert job.snapshot["imports"] == ["src"]
    assert job.host_count == 2
    assert job.target_workdir == "/runs/a"
    assert job.data_overrides == {"data.train": "@project/a.txt"}


def test_to_json_reproduces_stored_json():
    assert Job.from_json(STORED_JSON).to_json() == STORED_JSON


def test_job_name_is_stable():
    job = Job(launch_id="1", backend="slurm", workdir="gs://b/My run", config="lm_tiny", flags=[])
    assert job.name == "cb-my-run-996add2cab"
