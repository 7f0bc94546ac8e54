"""The `crossbeam predict` command."""

import contextlib
import sys

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import show_spinner

# Each of these is passed to `Run.predict` as a keyword argument, if it is on the command line.
GENERATION_FLAGS = (
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "samples",
    "chat",
    "seed",
    "generation_config",
)


def run_prediction(args: Arguments) -> None:
    """Writes the prediction for `--input` to `--out`, or prints it. A terminal gets it streamed."""
    from crossbeam.cli import prediction_io
    from crossbeam.generation import response_notes

    flags = args.flags
    options = {name: flags[name].value for name in GENERATION_FLAGS if flags[name].present}
    inputs = prediction_io.resolve_input(flags.input)
    output_path = prediction_io.resolve_output_path(flags.input, flags.out)
    has_streamed = False
    with contextlib.ExitStack() as spinner:

        def print_chunk(chunk: str) -> None:
            nonlocal has_streamed
            has_streamed = True
            spinner.close()
            print(chunk, end="", flush=True)

        spinner.enter_context(show_spinner("Loading, compiling and predicting"))
        run = args.open_run()
        if sys.stdout.isatty() and not output_path and run.workload.supports_streaming:
            options["stream"] = print_chunk
        prediction = run.predict(inputs, **options)

    for name, value in getattr(prediction, "attrs", {}).items():
        if name != response_notes.NOTE:  # That attribute is logged, and is part of the output.
            print(f"{name}: {value}\n")
    if output_path:
        prediction_io.write_prediction(prediction, output_path)
        print(f"Wrote {output_path}.")
    elif has_streamed:
        print()
    else:
        print(prediction_io.format_prediction(prediction))


COMMAND = Command(
    name="predict",
    summary="Run a checkpoint's model on a text, a file or a directory of images.",
    execute=run_prediction,
    required_flags=("workdir", "input"),
    optional_flags=("step", "config", "out", *GENERATION_FLAGS),
)
