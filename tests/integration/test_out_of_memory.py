"""What `crossbeam train` prints when the model exceeds the device's memory."""

from support.processes import run_command
from support.tiny_configs import build_train_args


def test_out_of_memory_error_suggests_fit_command(tmp_path, text):
    args = build_train_args(tmp_path, text, model__width=2**22, model__layers=8, steps=0)
    _, stderr = run_command(*args, status=1)
    assert "crossbeam fit" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
