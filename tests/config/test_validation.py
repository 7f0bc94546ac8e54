import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_configs import make_tiny_config, resolve_workload

from crossbeam import Config, InputError
from crossbeam.config import flatten, get_field_metadata, override, recipes, validate_config
from crossbeam.storage.checkpoint.checkpoint_metadata import serialize_settings

SETTING_NAMES = st.sampled_from(
    sorted(name for name, metadata in get_field_metadata().items() if not metadata.is_code)
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(SETTING_NAMES, VALUES)
def test_any_value_is_rejected_in_one_line_or_survives_serialization(name, value):
    try:
        config = validate_config(override(Config(), {name: value}))
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert validate_config(override(Config(), serialize_settings(config))) == config


@given(SETTING_NAMES, st.text(max_size=8) | VALUES.map(str))
def test_any_flag_is_rejected_or_changes_only_its_setting(name, text):
    try:
        config = recipes.apply_flags(Config(), [f"--config.{name}={text}"])
    except InputError:
        return
    defaults = flatten(Config())
    changed = {key for key, value in flatten(config).items() if value != defaults[key]}
    assert changed <= ({name, "steps"} if name == "epochs" else {name})


def test_misspelled_attribute_is_rejected_with_a_suggestion():
    with pytest.raises(InputError, match="did you mean warmup"):
        Config().optimizer.warm_up = 3


def test_resolved_config_is_read_only_and_its_copy_is_writable(text):
    config = resolve_workload(make_tiny_config(text)).config
    with pytest.raises(InputError, match="read-only"):
        config.model.layers = 9
    recipes.get_config(config).model.layers = 9
