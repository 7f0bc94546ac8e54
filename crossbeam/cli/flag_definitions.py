"""The type, default and help text of every flag. Each `Command` names the flags that it accepts."""

import functools
from collections.abc import Callable, Iterable

from absl import flags

from crossbeam.cluster.backends.registry import BACKEND_NAMES, DEFAULT_BACKEND

# One of absl's DEFINE functions, with every argument bound except `name` and `flag_values`.
type FlagDefinition = Callable[..., object]


def _declare(
    define: Callable[..., object], default: object, help_text: str, **constraints: object
) -> FlagDefinition:
    return functools.partial(define, default=default, help=help_text, **constraints)


_string = functools.partial(_declare, flags.DEFINE_string)
_integer = functools.partial(_declare, flags.DEFINE_integer)
_float = functools.partial(_declare, flags.DEFINE_float)
_boolean = functools.partial(_declare, flags.DEFINE_bool)
_enum = functools.partial(_declare, flags.DEFINE_enum)
_comma_list = functools.partial(_declare, flags.DEFINE_list)
_repeated_string = functools.partial(_declare, flags.DEFINE_multi_string)

FLAG_DEFINITIONS: dict[str, FlagDefinition] = {
    # Flags that several commands share.
    "config": _string(None, "a recipe's name, or a Python file that defines get_config()"),
    "workdir": _string(None, "the run directory, or the directory of a sweep's runs"),
    "step": _string("latest", "the checkpoint to read: latest (default), best or a step number"),
    "out": _string(None, "the output path"),
    "json": _boolean(False, "print the result as one JSON object"),
    "allow_change": _comma_list([], "settings that may differ from the stored run's, or `code`"),
    "branch_from": _string(
        None, "RUN@STEP, a checkpoint to continue; without --config, train uses its settings"
    ),
    # prepare
    "workers": _integer(1, "the number of processes that share the tokenization", lower_bound=1),
    "worker": _integer(0, "the index of this process, from 0 to --workers - 1", lower_bound=0),
    # train
    "log_level": _enum(
        "info", "the minimum severity to log", enum_values=["debug", "info", "warning", "error"]
    ),
    "profile": _string(None, "FIRST:LAST, the steps of which to record a profiler trace"),
    "benchmark": _integer(None, "time this many steps, and save nothing", lower_bound=1),
    "coordinator": _string(None, "HOST:PORT of rank 0, unless a scheduler provides it"),
    "num_processes": _integer(None, "the number of processes that train together"),
    "process_id": _integer(None, "the rank of this process"),
    # eval
    "follow": _boolean(False, "also evaluate each new checkpoint, until the run finishes"),
    "tasks": _comma_list([], "lm-evaluation-harness tasks: names, YAML files or directories"),
    "fewshot": _integer(None, "with --tasks, the number of in-context examples", lower_bound=0),
    "limit": _integer(None, "with --tasks, the maximum number of examples per task", lower_bound=1),
    # predict
    "input": _string(None, "a text, an input file, or a directory of images"),
    "max_tokens": _integer(
        None, "the maximum number of new tokens (default: 200, or the generation config's if lower)"
    ),
    "temperature": _float(
        None, "the sampling temperature; 0 is greedy (default: the generation config's, or 0.8)"
    ),
    "top_k": _integer(
        None, "sample from the k most likely tokens (default: the generation config's, or all)"
    ),
    "top_p": _float(
        None, "the probability mass for nucleus sampling (default: the generation config's, or 1)"
    ),
    "stop": _repeated_string([], "a string that ends generation, and is not output"),
    "samples": _integer(None, "the number of responses per prompt (default: 1)"),
    "chat": _boolean(None, "apply the chat template (default: true if the run trained on chats)"),
    "seed": _integer(None, "the sampling seed (default: 0)"),
    "generation_config": _boolean(
        None, "take defaults from the pretrained model's generation config (default: true)"
    ),
    # inspect, report and export
    "verify": _boolean(False, "verify the checksum of every stored file"),
    "x": _comma_list([], "the x axes of the plots: steps, time, tokens or flops"),
    "format": _enum(None, "the export format", enum_values=["hf", "peft", "onnx", "stablehlo"]),
    # fit and launch
    "accelerator": _string("cpu", "the accelerator type and chips per host, such as h100:8"),
    "hosts": _integer(1, "the number of hosts"),
    "cpu_per_accelerator": _integer(None, "the number of CPUs to request per chip"),
    "ram_per_accelerator": _float(None, "the GiB of host RAM to request per chip"),
    "quick": _boolean(False, "use the analytic estimate, even if the step could be compiled"),
    # launch
    "backend": _enum(DEFAULT_BACKEND, "where the jobs run", enum_values=BACKEND_NAMES),
    "sweep": _repeated_string([], "NAME=A,B,...; several sweeps form a Cartesian product"),
    "prepare": _integer(
        0,
        "tokenize the data with this many workers, instead of training",
        lower_bound=0,
        upper_bound=10**4,
    ),
    "dry_run": _boolean(False, "print the plan and each job, and submit nothing"),
    "wait": _boolean(False, "block until all units have ended; the local backend always does"),
    # launch: the fields of BackendOptions. The prefix names the backends that read each.
    "name": _string("crossbeam", "the experiment's title"),
    "parallel": _integer(
        0, "local: the maximum number of concurrent units (default: all that fit)", lower_bound=0
    ),
    "sbatch": _repeated_string([], "slurm: an extra sbatch option, such as --sbatch=--qos=low"),
    "hours": _float(
        0, "the scheduler's time limit, at which Slurm requeues", lower_bound=0, upper_bound=1e5
    ),
    "spot": _boolean(False, "kubernetes, vertex: use preemptible machines"),
    "disk_gb": _integer(0, "kubernetes, vertex: GB of disk per host, for the cache", lower_bound=0),
    "service_account": _string("", "kubernetes, vertex: an existing service account to run as"),
    "image": _string("", "kubernetes, vertex: a prebuilt container image"),
    "registry": _string("", "kubernetes, vertex: without --image, where to push the built image"),
    "base_image": _string("", "kubernetes, vertex: the image to build on (default: python:slim)"),
    "namespace": _string("", "kubernetes: the namespace (default: kubectl's current one)"),
    "queue": _string(
        "", "kubernetes: the Kueue LocalQueue that admits all of a job's pods at once"
    ),
    "node_selector": _string(None, "kubernetes: LABEL=VALUE,..., to replace GKE's node labels"),
    "volume": _string("", "kubernetes: CLAIM:/PATH, a PersistentVolumeClaim and its mount path"),
    "secret": _string("", "kubernetes: a Secret whose keys become environment variables"),
    "project": _string("", "vertex: the Google Cloud project (default: the credentials' project)"),
    "region": _string("us-central1", "vertex: the Google Cloud region (default: us-central1)"),
}


def define_flags(names: Iterable[str]) -> flags.FlagValues:
    """Returns a new, unparsed registry that contains only the flags called `names`."""
    flag_values = flags.FlagValues()
    for name in names:
        FLAG_DEFINITIONS[name](name, flag_values=flag_values)
    return flag_values
