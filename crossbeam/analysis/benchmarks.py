"""`crossbeam eval --tasks`: runs lm-evaluation-harness on a checkpoint, with no export."""

import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from crossbeam.analysis.likelihood import LikelihoodScorer
from crossbeam.errors import InputError, suggest_name
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.generation.decode_loop import Generator, Prompt, SamplingOptions
from crossbeam.interop.hf.generation_config import read_generation_config
from crossbeam.interop.hf.pretrained_metadata import read_pretrained_metadata
from crossbeam.models.language_model import LanguageModel
from crossbeam.runtime import multihost
from crossbeam.storage.checksummed_files import JsonObject
from crossbeam.storage.outages import StorageOutageError
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.storage.train_state import Arrays

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager

    from crossbeam.interop.lm_eval import HarnessBackend

log = logging.getLogger(__name__)

NO_POOL_VARIABLE = "DISABLE_MULTIPROC"
TRUNCATED_KEY = "truncated_prompts"
STORED_HARNESS_KEYS = ("results", "versions", "n-shot", "n-samples")
BOOTSTRAP_ITERATIONS = 1000


def create_backend(setup: RunSetup, weights: Arrays) -> "HarnessBackend":
    """Returns the harness's interface to the model.

    Raises:
        InputError: The model isn't a causal language model, or the harness isn't installed.
    """
    if not isinstance(setup.model_spec.build_standalone_model(weights), LanguageModel):
        raise InputError("--tasks needs a causal language model")
    if importlib.util.find_spec("lm_eval") is None:
        raise InputError("--tasks needs the harness; in crossbeam's clone, pip install '.[eval]'")
    from crossbeam.interop.lm_eval import HarnessBackend

    text_processor = setup.workload.text_processor  # type: ignore[attr-defined]
    context_length = text_processor.context_length

    def generate(prompts: Sequence[Prompt], options: SamplingOptions) -> list[list[int]]:
        return Generator(setup.build_serving_model(weights), context_length)(prompts, options)

    generation_config = read_generation_config(read_pretrained_metadata(setup.workload.assets))
    return HarnessBackend(
        text_processor.tokenizer,
        text_processor.end_token_ids,
        context_length,
        LikelihoodScorer(setup, weights, context_length),
        generate,
        generation_config,
    )


@contextlib.contextmanager
def _disable_process_pool() -> Iterator[None]:
    """Makes the harness bootstrap in this process, with the same result.

    Each worker of its pool would import `__main__`, and so run an unguarded script again.
    """
    previous_value = os.environ.get(NO_POOL_VARIABLE)
    os.environ[NO_POOL_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[NO_POOL_VARIABLE]
        else:
            os.environ[NO_POOL_VARIABLE] = previous_value


@_disable_process_pool()
def run_tasks(
    setup: RunSetup, weights: Arrays, names: Sequence[str], fewshot: int | None, limit: int | None
) -> JsonObject:
    """Returns the harness's results, with the request, the time and the harness's version.

    The arguments `names`, `fewshot` and `limit` are those of `Run.benchmark`.
    """
    backend = create_backend(setup, weights)
    import lm_eval

    try:
        task_manager, tasks = _resolve_tasks(names)
        output = lm_eval.simple_evaluate(
            backend,
            tasks=tasks,
            num_fewshot=fewshot,
            limit=limit,
            task_manager=task_manager,
            log_samples=False,
            bootstrap_iters=BOOTSTRAP_ITERATIONS,
            torch_random_seed=None,
        )
    except (OSError, KeyError) as error:
        raise InputError(f"the harness couldn't load the tasks: {error}") from error
    result = {key: output[key] for key in STORED_HARNESS_KEYS}
    if backend.truncated_count:
        result[TRUNCATED_KEY] = backend.truncated_count
        log.warning(
            "%d prompt(s) lost their start to fit the context of %d tokens.",
            backend.truncated_count,
            backend.max_length,
        )
    result["request"] = {"tasks": list(names), "fewshot": fewshot, "limit": limit}
    result["time"] = time.time()
    result["lm_eval"] = importlib.metadata.version("lm_eval")
    return json.loads(json.dumps(result, default=float))  # This converts NumPy's scalars.


def _resolve_tasks(names: Sequence[str]) -> tuple["TaskManager", list[str]]:
    """Returns a task manager, and `names` with each directory replaced by the tasks in it.

    Indexing the built-in tasks takes seconds, so it is skipped unless one of them is named.
    """
    from lm_eval.tasks import TaskManager

    directories = [name for name in names if os.path.isdir(name)]
    task_names = [name for name in names if not os.path.exists(name)]
    local_manager = TaskManager(include_path=directories, include_defaults=False)
    manager = local_manager
    if set(task_names) - set(local_manager.all_tasks):
        manager = TaskManager(include_path=directories)
    for name in task_names:
        if name not in manager.all_tasks:
            hint = suggest_name(name, manager.all_tasks)
            if not hint.endswith("?"):  # With no close match, it would list thousands of tasks.
                hint = "`lm-eval ls tasks` lists them"
            raise InputError(f"there is no task or task file {name}; {hint}")
    if directories and not local_manager.all_subtasks:
        raise InputError(f"{directories[0]} holds no task's YAML file")
    tasks = [name for name in names if name not in directories] + local_manager.all_subtasks
    return manager, list(dict.fromkeys(tasks))


def store_result(run_directory: RunDirectory, step: int, result: JsonObject) -> None:
    """Stores a result of `run_tasks` with the run. It only warns if the run is read-only."""
    if not multihost.is_primary_host():
        return
    try:
        run_directory.write_benchmark_result({"step": step, "scores": _get_scores(result)} | result)
    except (InputError, OSError, StorageOutageError) as error:
        log.warning("The scores weren't stored with the run: %s", error)


def summarize_result(step: int, result: JsonObject) -> dict[str, float]:
    """Returns the step, the count of truncated prompts if there were any, and the scores."""
    summary: dict[str, float] = {"step": step}
    if TRUNCATED_KEY in result:
        summary[TRUNCATED_KEY] = result[TRUNCATED_KEY]
    return summary | _get_scores(result)


def _get_scores(result: JsonObject) -> dict[str, float]:
    """Returns each score by `TASK/METRIC`. The harness names one `METRIC,FILTER`."""
    return {
        f"{task}/{name.removesuffix(',none')}": value
        for task, metrics in result["results"].items()
        for name, value in metrics.items()
        if "," in name and isinstance(value, float | int)
    }
