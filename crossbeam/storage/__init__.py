"""Persistence: local and bucket paths, the run directory, checkpoints, checksums and the lock.

Start with `run_directory.py`, which reads a run, and `checkpoint/saving.py`, which commits a
checkpoint. docs/run-directory.md describes the stored format.
"""
