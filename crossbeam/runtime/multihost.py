"""Collective operations between the processes of one job. With one process they return at once.

Every host must call these functions in the same order.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from crossbeam.errors import DeviceError, Error, InputError, Stopped
from crossbeam.runtime import failures, jax_internals

# A barrier waits indefinitely for a slow host, since the watchdog detects a lost one.
MAX_TIMEOUT_MS = 2**31 - 1
# The classes as which an exception can be raised on the other hosts, from the most specific.
TRANSFERABLE_ERROR_CLASSES = (DeviceError, Stopped, InputError, Error)
_RAISED_ON_ALL_HOSTS_ATTRIBUTE = "_crossbeam_raised_on_all_hosts"

_collective_ids = itertools.count()


def is_primary_host() -> bool:
    """Returns whether this process is rank 0, which does the work that only one host should."""
    return jax.process_index() == 0


def all_gather[T](value: T) -> list[T]:
    """Returns every host's `value`, in rank order. This is also a barrier.

    `value` must be serializable as JSON, and with several hosts it is returned as JSON decodes it.
    """
    client = jax_internals.get_coordination_client()
    if client is None:
        return [value]
    prefix = f"crossbeam/gather/{next(_collective_ids)}"
    client.key_value_set(f"{prefix}/{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier(prefix, MAX_TIMEOUT_MS)
    texts_by_rank = {parse_rank(key): text for key, text in client.key_value_dir_get(prefix)}
    return [json.loads(texts_by_rank[rank]) for rank in range(jax.process_count())]


def parse_rank(key: str) -> int:
    """Returns the rank at the end of a key "PREFIX/RANK" of the coordination service."""
    return int(key.rpartition("/")[2])


@contextlib.contextmanager
def run_primary_first() -> Iterator[None]:
    """Runs the block on rank 0 before the other hosts, so a shared cache is filled once."""
    if not is_primary_host():
        all_gather(None)
    yield
    if is_primary_host():
        all_gather(None)


def raise_on_all_hosts(exception: Exception | None) -> None:
    """Waits at a barrier, then raises on every host if any host passed an exception.

    A host that passed one raises that. The others raise an `Error` with the same message and exit
    status.
    """
    client = jax_internals.get_coordination_client()
    if client is not None:
        # Only a host with an exception writes, so the normal cost doesn't grow with the hosts.
        prefix = f"crossbeam/exceptions/{next(_collective_ids)}"
        if exception is not None:
            client.key_value_set(f"{prefix}/{jax.process_index()}", _serialize_exception(exception))
        client.wait_at_barrier(prefix, MAX_TIMEOUT_MS)
        reports = sorted(client.key_value_dir_get(prefix))
        if exception is None and reports:
            _, text = reports[0]
            exception = _deserialize_exception(text)
    if exception is not None:
        vars(exception)[_RAISED_ON_ALL_HOSTS_ATTRIBUTE] = True
        raise exception


def _serialize_exception(exception: Exception) -> str:
    error = failures.classify_exception(exception) or exception
    message = f"{error} (on rank {jax.process_index()})"
    for class_index, error_class in enumerate(TRANSFERABLE_ERROR_CLASSES):
        if isinstance(error, error_class):
            return json.dumps([class_index, message])
    class_index = TRANSFERABLE_ERROR_CLASSES.index(Error)
    return json.dumps([class_index, f"{type(error).__name__}: {message}"])


def _deserialize_exception(text: str) -> Error:
    class_index, message = json.loads(text)
    return TRANSFERABLE_ERROR_CLASSES[class_index](message)


@contextlib.contextmanager
def share_exceptions() -> Iterator[None]:
    """Ends the block with a barrier, at which an exception from any host is raised on all.

    The code inside must not communicate with other hosts.
    """
    try:
        yield
    except Exception as exception:
        raise_on_all_hosts(exception)
    else:
        raise_on_all_hosts(None)


def is_raised_on_all_hosts(exception: BaseException) -> bool:
    """Returns whether every host raised `exception` at the same point, so can run collectives."""
    return jax.process_count() == 1 or _RAISED_ON_ALL_HOSTS_ATTRIBUTE in vars(exception)


def validate_hosts_agree(values: Mapping[str, object]) -> None:
    """Raises `InputError` on every host if any entry of `values` differs from rank 0's."""
    primary_values, *other_hosts_values = all_gather(values)
    for rank, host_values in enumerate(other_hosts_values, start=1):
        for name, expected in primary_values.items():
            actual = host_values.get(name)
            if actual != expected:
                raise InputError(
                    f"the hosts disagree on {name}: {expected} on rank 0, {actual} on rank {rank}"
                )


class AllReduceFlags:
    """Computes the logical OR of boolean flags over all hosts, without blocking on the result.

    With several hosts, each call returns the result for the previous call's flags. All hosts
    therefore see a flag at the same call, and none waits for the devices.
    """

    def __init__(self) -> None:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "all")
        self._row_per_device = jax.NamedSharding(mesh, jax.P("all"))
        self._reduce_rows = jax.jit(
            lambda flags: flags.max(0), out_shardings=jax.NamedSharding(mesh, jax.P())
        )
        self._pending_result: jax.Array | None = None

    def __call__(self, *flags: bool) -> tuple[bool, ...]:
        """Contributes this host's `flags`, and returns the reduced flags."""
        if jax.process_count() == 1:
            return flags
        local_rows = np.tile(np.array(flags, np.int32), (jax.local_device_count(), 1))
        rows = jax.make_array_from_process_local_data(self._row_per_device, local_rows)
        previous_result = self._pending_result
        self._pending_result = self._reduce_rows(rows)
        if previous_result is None:
            return (False,) * len(flags)
        return tuple(map(bool, np.asarray(previous_result)))
