"""Tunes glibc's allocator so that a CPU step reuses the temporary buffer of the previous step.

By default glibc returns a large freed block to the kernel, and the next step pays a page fault for
each page of it. No function here changes the allocator under another C library.
"""

import ctypes
import gc
import importlib.util
import os
import platform

import jax

# Parameters of `mallopt`, from glibc's malloc.h.
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4

# glibc unmaps a thread's heap of this size once it is empty, unless M_TOP_PAD is larger.
THREAD_HEAP_BYTES = 2**26
RESERVED_BLOCK_BYTES = 2**27
RESERVED_BLOCK_COUNT = 4
ASYNC_DISPATCH_OPTION = "jax_cpu_enable_async_dispatch"

_is_retention_requested = False
_has_reserved_blocks = False


def retain_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, if this process will compute on the CPU.

    Only the main thread's heap retains blocks of any size, so this also makes JAX run programs
    synchronously, on the calling thread. If all threads shared that heap instead, the compiler's
    threads would contend for its lock.

    This can't be undone, so only crossbeam's own commands may call it, before JAX initializes.
    """
    global _is_retention_requested
    if _is_retention_requested:
        return
    _is_retention_requested = True
    if not _is_glibc() or _may_use_accelerator():
        return
    jax.config.update(ASYNC_DISPATCH_OPTION, False)
    parameters = {
        # Fast bins would reuse the fragments left by aligning the temporary buffer, which would
        # then no longer fit at its previous address.
        M_MXFAST: 0,
        M_MMAP_MAX: 0,
        M_TRIM_THRESHOLD: -1,
        M_TOP_PAD: THREAD_HEAP_BYTES + 2**20,
    }
    for parameter, value in parameters.items():
        ctypes.CDLL(None).mallopt(parameter, value)


def is_retention_requested() -> bool:
    """Returns whether this process has called `retain_freed_memory`."""
    return _is_retention_requested


def reserve_small_allocation_space() -> None:
    """Creates free blocks below XLA's temporary buffer, once, if freed memory is retained.

    A small allocation above that buffer fragments the heap, so the next step allocates a second
    buffer and peak RSS doubles. The free blocks use no physical memory until they are written to.
    """
    global _has_reserved_blocks
    if _has_reserved_blocks:
        return
    _has_reserved_blocks = True
    if not (_is_retention_requested and _is_glibc()):
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    addresses = [libc.malloc(RESERVED_BLOCK_BYTES) for _ in range(2 * RESERVED_BLOCK_COUNT)]
    # Every second block stays allocated, so that the free ones can't coalesce.
    for address in addresses[::2]:
        libc.free(ctypes.c_void_p(address))


def release_freed_memory() -> None:
    """Returns freed memory to the kernel, including buffers that only reference cycles hold.

    Call it after one-time work with large buffers, such as restoring a checkpoint.
    """
    gc.collect()
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _may_use_accelerator() -> bool:
    """Returns whether JAX may choose a GPU or a TPU, without initializing its backends."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
