"""Updates the variables that a rule updates instead of the optimizer: router biases, fp8 ranges."""

import jax
import jax.numpy as jnp

from crossbeam.experiment.model_spec import ModelSpec
from crossbeam.storage.train_state import Arrays


def get_gradient_signal_paths(model_spec: ModelSpec) -> list[str]:
    """Returns the paths of the rule-updated variables whose signal is their own gradient."""
    return [
        path
        for path, variable in model_spec.rule_updated_variables.items()
        if "signal_name" not in variable.get_metadata()
    ]


def apply_update_rules(
    model_spec: ModelSpec, weights: Arrays, grads: Arrays, means: Arrays
) -> Arrays:
    """Returns the new value of each `roles.RuleUpdatedVariable`, by path.

    Args:
        model_spec: The model's spec.
        weights: The current values.
        grads: The gradients, including those at `get_gradient_signal_paths`.
        means: The batch mean of each sown value, by names such as `expert_load/layer_0`.
    """
    new_values = {}
    for path, variable in model_spec.rule_updated_variables.items():
        metadata = variable.get_metadata()
        layer_indexes = model_spec.layer_indexes[path] or ()
        if "signal_name" in metadata:
            names = [f"{metadata['signal_name']}/layer_{index}" for index in layer_indexes]
            signal = jnp.stack([means[name] for name in names])
        else:
            signal = grads[path]
        apply_rule = jax.vmap(metadata["rule"]) if layer_indexes else metadata["rule"]
        new_values[path] = apply_rule(weights[path], signal)
    return new_values
