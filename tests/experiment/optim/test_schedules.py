"""Learning-rate schedules, against values that are computed by hand."""

import numpy as np
import pytest

from crossbeam.experiment.optim.schedules import ScheduleConfig, create_schedule


@pytest.mark.parametrize(
    ("options", "expected_decay"),
    [
        ({"name": "constant"}, [1, 1, 1, 1]),
        ({"name": "cosine", "final_scale": 0.2}, [1, 0.2 + 0.4 * (1 + 0.5**0.5), 0.6, 0.2]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0]),
        ({"name": "polynomial"}, [1, 0.75**2, 0.25, 0]),
        ({"name": "step", "milestones": (40, 61)}, [1, 0.1, 0.1, 0.01]),
        ({"name": "trapezoid", "cooldown": 0.5}, [1, 1, 0.8, 0]),
    ],
)
def test_schedule_warms_up_and_decays(options, expected_decay):
    schedule = create_schedule(ScheduleConfig(warmup=20, **options), 100)
    actual = [schedule(step) for step in (0, 9, 20, 40, 60, 100)]
    np.testing.assert_allclose(actual, [0.05, 0.5, *expected_decay], atol=1e-6)


def test_warmup_below_one_is_a_fraction_of_the_steps():
    assert create_schedule(ScheduleConfig(warmup=0.5), 100)(24) == 0.5


@pytest.mark.parametrize(("rule", "expected"), [("none", 1), ("sqrt", 2), ("linear", 4)])
def test_learning_rate_scales_with_batch_size(rule, expected):
    config = ScheduleConfig(batch_size=1024, batch_scaling=rule)
    assert create_schedule(config, 10)(0) == expected
