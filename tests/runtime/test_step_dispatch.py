"""On a CPU, only steps with a large temporary buffer wait for the previous step."""

import jax
import jax.numpy as jnp
import pytest

from crossbeam.runtime import glibc_malloc, step_dispatch


@pytest.mark.parametrize(("threshold_bytes", "expected_wait_count"), [(2**27, 0), (0, 2)])
def test_only_large_steps_wait_for_previous_state(
    monkeypatch, threshold_bytes, expected_wait_count
):
    state = jnp.eye(64)
    step = jax.jit(lambda x, scale: (x @ x @ x) * scale).lower(state, 1.0).compile()
    awaited_states = []
    monkeypatch.setattr(step_dispatch, "LARGE_BUFFER_BYTES", threshold_bytes)
    monkeypatch.setattr(jax, "block_until_ready", awaited_states.append)
    monkeypatch.setattr(glibc_malloc, "reserve_small_allocation_space", lambda: None)

    dispatcher = step_dispatch.StepDispatcher()
    for _ in range(2):
        state = dispatcher.dispatch(step, state, 2.0)

    assert len(awaited_states) == expected_wait_count
    assert state[0, 0] == 16
