"""Reads results: a stored run, its curves and plots, comparisons of runs, and exports.

The entry points are `crossbeam.load` (`run_loading.py`), which returns a `Run` (`run.py`), and
`crossbeam.compare` (`comparison.py`).
"""
