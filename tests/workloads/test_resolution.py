"""The resolution of a config into a workload."""

import pytest
from support.toy_workloads import make_toy_config, make_variant_config

from crossbeam import InputError
from crossbeam.workloads.resolution import resolve_workload


def test_replaced_override_that_selects_trained_weights_is_rejected():
    message = r"Variant\.trains; define get_pretrained_loader\(\)\.is_trainable"
    with pytest.raises(InputError, match=message):
        resolve_workload(make_variant_config(trains=lambda self, path: True))


def test_other_replaced_override_logs_its_replacement(caplog):
    resolve_workload(make_variant_config(names_of=lambda self, term: []))
    assert "Variant.names_of; define get_class_names" in caplog.text


def test_workload_without_replaced_methods_logs_no_warning(caplog):
    with caplog.at_level("WARNING", "crossbeam"):
        resolve_workload(make_toy_config())
    assert not caplog.messages
