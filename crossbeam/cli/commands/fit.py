"""The `crossbeam fit` command."""

from crossbeam.cli.arguments import Arguments
from crossbeam.cli.command import Command
from crossbeam.cli.console import print_result
from crossbeam.cli.planning_environment import use_planning_environment


def print_memory_estimate(args: Arguments) -> None:
    """Prints the memory that each device needs, and settings that fit if the recipe does not."""
    with use_planning_environment(offline=False):
        from crossbeam import workloads
        from crossbeam.experiment.memory_estimation import estimate_memory

        workload = workloads.resolve_workload(args.load_config())
        estimate = estimate_memory(workload, args.parse_accelerator_request(), args.flags.quick)
        print_result(estimate, as_json=args.flags.json)


COMMAND = Command(
    name="fit",
    summary="Estimate whether a recipe fits an accelerator's memory, and which settings would.",
    execute=print_memory_estimate,
    required_flags=("config", "accelerator"),
    optional_flags=("hosts", "ram_per_accelerator", "quick", "json"),
)
