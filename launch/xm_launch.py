"""Runs `crossbeam launch` as an XManager script. Everything after `--` is a flag of that command.

xmanager launch launch/xm_launch.py -- --config=lm_tiny --workdir=runs/a --config.data.train=FILE
"""

import re
import sys

from absl import app, flags
from xmanager.xm import utils  # noqa: F401  Defines --xm_launch_script, which XManager passes.

from crossbeam import cli


def define_placeholder_flags() -> None:
    """Defines each unknown flag on the command line, so that XManager does not reject it."""
    for arg in flags.FLAGS.read_flags_from_files(sys.argv[1:]):
        match = re.match(r"--([\w.]+)", arg)
        if match and match[1] not in flags.FLAGS:
            placeholder = flags.Flag(flags.ArgumentParser(), None, match[1], None, "", boolean=True)
            flags.DEFINE_flag(placeholder)


def main(_: list[str]) -> None:
    """Passes the original arguments, except for XManager's own, to `crossbeam launch`."""
    args = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else sys.argv[1:]
    cli.main(["launch", *(arg for arg in args if not arg.startswith("--xm_"))])


# XManager parses the command line after it imports this module, and before it calls `main`.
define_placeholder_flags()

if __name__ == "__main__":
    app.run(main)
