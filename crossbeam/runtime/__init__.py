"""Devices and processes: the mesh, multi-host coordination, the watchdog, XLA and autotuning.

This file imports nothing, so that the launcher can use `accelerators`, `failures` and `interrupts`
without loading JAX.
"""
