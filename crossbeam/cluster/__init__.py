"""Plans jobs, submits them to a scheduler through XManager, and restarts them.

On the user's machine, `launcher.py` builds a `LaunchPlan` and `work_units.py` submits it. Inside
each job, `supervisor.py` runs the command. The two sides and `unit_status.py` communicate through
the files in `status_files.py`. Everything specific to one scheduler is in `backends/`.
"""
