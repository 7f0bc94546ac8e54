"""Makes `python -m crossbeam` equivalent to the `crossbeam` command."""

from crossbeam.cli import main

main()
