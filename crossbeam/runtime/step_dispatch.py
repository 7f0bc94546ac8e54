"""Runs compiled training steps, with the memory workarounds that XLA's CPU backend needs."""

import time
from typing import Any

import jax
import psutil
from jax.stages import Compiled

from crossbeam.runtime import glibc_malloc

# On a CPU, steps with a larger temporary buffer than this run one at a time.
LARGE_BUFFER_BYTES = glibc_malloc.RESERVED_BLOCK_BYTES
# XLA frees a step's temporary buffer shortly after its results are ready.
BUFFER_RELEASE_DELAY_S = 0.01
# The RSS at this step is the baseline. Above factor x baseline + margin, the heap is trimmed.
RSS_BASELINE_STEP = 3
RSS_GROWTH_FACTOR = 1.25
RSS_MARGIN_BYTES = 2**28


class StepDispatcher:
    """Calls the compiled steps of one run, and bounds the host memory that they use."""

    def __init__(self) -> None:
        self._is_single_process_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
        self._inspected_steps: set[Compiled] = set()
        self._has_large_step = False
        self._process = psutil.Process()
        self._steps_since_trim = 0
        self._baseline_rss_bytes = 0

    @property
    def is_synchronous(self) -> bool:
        """Whether `dispatch` returns only once the step has finished."""
        return not jax.config.values[glibc_malloc.ASYNC_DISPATCH_OPTION]

    def dispatch(self, step: Compiled, state: object, *args: object) -> Any:
        """Returns `step(state, *args)`, whose arrays may not be ready yet.

        Args:
            step: The compiled training step.
            state: The result of the previous step. If the step is large and runs on a CPU, this
                call waits until `state` is ready.
            *args: The step's other arguments.
        """
        self._inspect_step(step)
        if self._has_large_step:
            # A queued step would allocate its temporary buffer before the previous one is free.
            jax.block_until_ready(state)
            time.sleep(BUFFER_RELEASE_DELAY_S)
            glibc_malloc.reserve_small_allocation_space()
        if glibc_malloc.is_retention_requested():
            self._trim_fragmented_heap()
        return step(state, *args)

    def _inspect_step(self, step: Compiled) -> None:
        """Sets `_has_large_step` if `step` runs on the CPU and has a large temporary buffer."""
        if not self._is_single_process_cpu or step in self._inspected_steps:
            return
        self._inspected_steps.add(step)
        memory = step.memory_analysis()
        if memory is not None and memory.temp_size_in_bytes > LARGE_BUFFER_BYTES:
            self._has_large_step = True

    def _trim_fragmented_heap(self) -> None:
        """Releases retained memory if RSS grows, as it does once the free blocks are too small."""
        self._steps_since_trim += 1
        rss_bytes = self._process.memory_info().rss
        if self._steps_since_trim <= RSS_BASELINE_STEP:
            self._baseline_rss_bytes = rss_bytes
        elif rss_bytes > RSS_GROWTH_FACTOR * self._baseline_rss_bytes + RSS_MARGIN_BYTES:
            glibc_malloc.release_freed_memory()
            self._steps_since_trim = 0
