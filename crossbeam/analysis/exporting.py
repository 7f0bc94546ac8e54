"""`crossbeam export`. An export is moved to its path only after its outputs match the model's.

A setup is a `RunSetup`: a workload, with its model's weight specs and its device layout.
"""

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from etils import epath
from flax import nnx

from crossbeam.config import Model
from crossbeam.data.tabular.label_schema import SCHEMA_ASSET
from crossbeam.errors import Error, InputError, suggest_name
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.interop.hf import config_conversion, safetensors_import
from crossbeam.interop.hf.checkpoint import HfCheckpoint
from crossbeam.interop.onnx import export_onnx
from crossbeam.interop.serving_signature import ServingFunction, ServingInputs
from crossbeam.interop.stablehlo import export_stablehlo
from crossbeam.storage import hub, paths
from crossbeam.storage.train_state import Arrays

FORMATS = ("hf", "peft", "onnx", "stablehlo")
# These formats are directories, and are written from weights that stay sharded on their devices.
DIRECTORY_FORMATS = ("hf", "peft")
TOLERANCE = 1e-3  # Relative to the largest output, or absolute if that is below 1.
# These differ, so that the verification also shows that the export's batch axis is dynamic.
TRACING_BATCH_SIZE = 2
VERIFICATION_BATCH_SIZE = 3


def export_model(
    setup: RunSetup, weights: Arrays, export_format: str, output_path: paths.PathLike
) -> float:
    """Writes an export, and returns the largest difference between its outputs and the model's.

    Args:
        setup: A setup that computes in float32.
        weights: An array for each of its weights.
        export_format: One of `FORMATS`.
        output_path: A local path that doesn't exist, or an empty directory for a directory format.

    Raises:
        InputError: The format is unknown or doesn't suit the model, or `output_path` is unusable.
        Error: The difference exceeds `TOLERANCE`.
    """
    destination = paths.resolve(output_path)
    _validate_request(export_format, destination)
    paths.make_parent_directory(destination)
    workload = setup.workload
    if export_format in DIRECTORY_FORMATS and workload.get_exporter().hf_writer is None:
        raise InputError(
            f"transformers has no model like {type(workload).__name__}'s; "
            "export as onnx or stablehlo"
        )
    inputs = workload.serving_inputs(VERIFICATION_BATCH_SIZE)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".export-") as directory:
        staging_path = Path(directory, destination.name)
        actual = _write_export(setup, weights, export_format, staging_path)(inputs)
        expected = _compute_outputs(setup, weights, inputs)
        difference = float(np.abs(actual - expected).max())
        is_close = difference <= TOLERANCE * max(1, np.abs(expected).max())  # False for NaN.
        if not is_close:
            raise Error(f"the export differs from the model by {difference:.3g}, so was not kept")
        _apply_default_permissions(staging_path)
        for file in staging_path.parent.iterdir():  # ONNX may store weights in a second file.
            file.replace(destination.parent / file.name)
    return difference


def _validate_request(export_format: str, destination: epath.Path) -> None:
    """Raises InputError for an unknown format, or a `destination` that is remote or in use."""
    if export_format not in FORMATS:
        hint = suggest_name(export_format, FORMATS)
        raise InputError(f"there is no format {export_format!r}; {hint}")
    if paths.is_remote(destination):
        raise InputError("export to a local path, then copy it to the bucket")
    if not destination.exists():
        return
    is_empty_directory = destination.is_dir() and not paths.list_directory(destination)
    if not (export_format in DIRECTORY_FORMATS and is_empty_directory):
        raise InputError(f"{destination} exists; name a new path")


def _write_export(
    setup: RunSetup, weights: Arrays, export_format: str, path: Path
) -> ServingFunction:
    """Writes the export to `path`, and returns a function that runs what was written."""
    if export_format not in DIRECTORY_FORMATS:
        return _write_graph(setup, weights, export_format, path)
    hf_writer = setup.workload.get_exporter().hf_writer
    assert hf_writer is not None
    if export_format == "peft":
        hf_writer.write_adapter(weights, path)
        return functools.partial(_compute_outputs, setup, hf_writer.read_adapter(weights, path))
    hf_writer.write_model(weights, path)
    builtin_setup, stored_weights = _load_hf_export(setup, hf_writer.task, path)
    return functools.partial(_compute_outputs, builtin_setup, stored_weights)


def _write_graph(
    setup: RunSetup, weights: Arrays, export_format: str, path: Path
) -> ServingFunction:
    """Writes an ONNX or a StableHLO file, and returns a function that runs it."""
    workload = setup.workload
    host_weights = {
        name: np.asarray(weights[name], spec.dtype)
        for name, spec in setup.model_spec.weight_specs.items()
    }
    model = setup.model_spec.build_standalone_model(jax.device_put(host_weights), export_format)

    def serve(inputs: ServingInputs) -> jax.Array:
        # A module may mutate its variables only in the trace that created them, and a wrapped
        # Linen module advances its random streams in every call.
        return workload.serve(nnx.clone(model), inputs)

    example_inputs = workload.serving_inputs(TRACING_BATCH_SIZE)
    max_length = workload.get_exporter().max_input_length
    if export_format == "stablehlo":
        with jax.default_matmul_precision("highest"):
            return export_stablehlo(serve, example_inputs, max_length, path)
    weight_bytes = sum(array.nbytes for array in host_weights.values())
    with jax.default_matmul_precision(None):
        return export_onnx(serve, example_inputs, max_length, path, weight_bytes)


def _compute_outputs(
    setup: RunSetup, weights: Mapping[str, jax.Array | np.ndarray], inputs: ServingInputs
) -> np.ndarray:
    """Returns `Workload.serve`'s outputs, with full-precision matmuls."""

    def serve(weights: Arrays, inputs: ServingInputs) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return setup.workload.serve(setup.model_spec.build_standalone_model(weights), inputs)

    return np.asarray(jax.jit(serve, out_shardings=setup.layout.get_sharding())(weights, inputs))


def _load_hf_export(
    setup: RunSetup, task: str, directory: Path
) -> tuple[RunSetup, Mapping[str, jax.Array | np.ndarray]]:
    """Loads the Hugging Face export in `directory` into a built-in model, from its files alone.

    No user code is involved, so a custom part that transformers can't express causes a mismatch.
    """
    workload = setup.workload
    model_path = str(directory)
    builtin_class = next(
        cls for cls in type(workload).__mro__ if cls.__module__.startswith("crossbeam.")
    )
    hf_config = hub.fetch_json(model_path, "config.json") or {}
    family, model_settings = config_conversion.from_hf_config(hf_config, model_path)
    config = dataclasses.replace(
        workload.config, model=Model(**model_settings), workload=builtin_class
    )
    # The export's last layer already converts a regression target to its original units.
    assets = {name: content for name, content in workload.assets.items() if name != SCHEMA_ASSET}
    builtin_setup = RunSetup(builtin_class(config, assets), setup.layout)
    weight_specs = builtin_setup.model_spec.weight_specs
    checkpoint = HfCheckpoint(model_path, family.body_prefix)
    readers = safetensors_import.create_readers(checkpoint, family, task, weight_specs, "(?!)")
    weights: dict[str, jax.Array | np.ndarray] = {}
    for name, spec in weight_specs.items():
        if name in readers:
            weights[name] = jax.make_array_from_callback(
                spec.shape, spec.sharding, readers[name], spec.dtype
            )
        else:
            weights[name] = np.zeros(spec.shape, spec.dtype)
    return builtin_setup, weights


def _apply_default_permissions(staging_path: Path) -> None:
    """Gives every staged file the umask's mode. Some libraries create files with mode 0600."""
    reference_file = Path(f"{staging_path}.mode")
    reference_file.touch()
    for file in filter(Path.is_file, staging_path.parent.rglob("*")):
        shutil.copymode(reference_file, file)
    reference_file.unlink()
