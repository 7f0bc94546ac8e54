"""One module per operation, each with a portable reference implementation and faster ones.

An operation takes `KernelOptions`, from which `crossbeam.runtime.kernel_selection` selects the
implementation to trace.
"""
