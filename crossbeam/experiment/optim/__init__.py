"""Optax optimizers and learning-rate schedules, each built from its own frozen config."""
