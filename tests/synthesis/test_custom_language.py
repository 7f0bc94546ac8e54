import pytest
from support import ROOT

import crossbeam


@pytest.mark.slow
def test_arithmetic_example_trains_and_predicts(tmp_path):
    config = crossbeam.get_config(ROOT / "examples/arithmetic.py")
    config.steps = 60
    run = crossbeam.train(config, tmp_path)
    table = run.predict({"a": [1, 4, 7, 10], "b": [5, 2, 3, 3], "c": [6, 12, 28, None]})
    assert table["c"].tolist()[-1] == 40
