import dataclasses

import pytest

from crossbeam import Config
from crossbeam.config import recipes, validate_config


def test_flags_set_fields_of_every_type():
    assignments = [
        "epochs=1.5",
        "data.weights=1,2",
        "data.curriculum=((5,(2,1)),)",
        "model.bias=false",
        "data.train=a b",
    ]
    config = recipes.apply_flags(Config(), [f"--config.{text}" for text in assignments])
    assert (config.steps, config.epochs, config.model.bias) == (None, 1.5, False)
    assert (config.data.weights, config.data.curriculum) == ((1, 2), ((5, (2, 1)),))
    assert config.data.train == "a b"


@pytest.mark.parametrize("name", recipes.list_recipes())
def test_recipe_is_valid(name):
    config = recipes.get_config(name)
    assert validate_config(dataclasses.replace(config)) == config
