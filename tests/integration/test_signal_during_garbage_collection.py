import signal

import pytest
from support.processes import finish_process, start_command
from support.tiny_configs import build_toy_train_args

# The signal is handled inside a garbage collector callback, which discards any exception.
CONFIG_SOURCE = """
import gc, signal, time

def send_signal(phase, info):
    gc.callbacks.remove(send_signal)
    signal.raise_signal({signal_number})

gc.callbacks.append(send_signal)
gc.collect()
time.sleep(30)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_inside_a_garbage_collector_callback_stops_the_command(tmp_path, signal_number):
    source = CONFIG_SOURCE.format(signal_number=int(signal_number))
    process = start_command(*build_toy_train_args(tmp_path, source=source, steps=1))
    _, stderr = finish_process(process, 75)
    assert "interrupted" in stderr
