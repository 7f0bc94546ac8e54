"""Calls a workload's `loss`, and validates and names the terms that it returns.

A term is one named result of `Workload.loss`, a loss or a metric. Its mean is its total divided by
its weight.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from crossbeam.errors import InputError
from crossbeam.workload import Batch, Sum, Workload


def is_loss(name: str) -> bool:
    """Returns whether the term `name` is part of the objective, and not only a metric."""
    return name == "loss" or name.startswith("loss/")


def is_reported(name: str) -> bool:
    """Returns whether the term `name` is logged. A leading underscore hides a term."""
    return not name.startswith("_")


def compute_loss_terms(workload: Workload, model: nnx.Module, batch: Batch) -> dict[str, Sum]:
    """Returns the terms of `workload.loss`, each with a float32 total and weight per example.

    Raises:
        InputError: No term is a loss, or a term doesn't have one value per example.
    """
    batch_size = len(jax.tree.leaves(batch)[0])
    output = workload.loss(model, batch)
    terms = output if isinstance(output, Mapping) else {"loss": output}
    loss_names = list(filter(is_loss, terms))
    if not loss_names or ("loss" in loss_names and len(loss_names) > 1):
        raise InputError(f"loss() must return `loss`, or terms named `loss/...`, not {list(terms)}")
    validated_terms = {}
    for name, term in terms.items():
        total, weight = term if isinstance(term, tuple) else Sum(term)
        if jnp.shape(total) != (batch_size,) or jnp.shape(weight) not in ((), (batch_size,)):
            raise InputError(
                f"loss() returned {name!r} with shape {jnp.shape(total)} for {batch_size} "
                "examples; take no mean: return a value for each example, or "
                "Sum(totals, weights) with one of each per example"
            )
        weight = jnp.broadcast_to(jnp.asarray(weight, jnp.float32), batch_size)
        validated_terms[name] = Sum(jnp.asarray(total, jnp.float32), weight)
    return validated_terms
