"""The `crossbeam export` command."""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import show_spinner


def export_model(args: Arguments) -> None:
    """Writes the model to `--out`, and prints how closely the export's outputs match its own."""
    with show_spinner("Exporting, and verifying the export"):
        max_difference = args.open_run().export(args.flags.format, args.flags.out)
    print(f"Wrote {args.flags.out}; it matches the model within {max_difference:.1g}.")


COMMAND = Command(
    name="export",
    summary="Export a checkpoint's model in Hugging Face, PEFT, ONNX or StableHLO format.",
    execute=export_model,
    required_flags=("workdir", "format", "out"),
    optional_flags=("step", "config"),
)
