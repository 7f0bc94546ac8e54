"""Exports a serving function, with its weights, as an ONNX model."""

import importlib.util
from pathlib import Path

import jax
import numpy as np

from crossbeam.errors import InputError
from crossbeam.interop.serving_signature import ServingFunction, ServingInputs, get_symbolic_shapes

# jax2onnx pins an older Orbax than crossbeam needs, although it never imports Orbax.
INSTALL_INSTRUCTIONS = (
    "in crossbeam's clone, pip install '.[onnx]' && pip install --no-deps jax2onnx==0.20.0"
)
MAX_EMBEDDED_WEIGHT_BYTES = 2e9  # A Protobuf message is limited to 2 GiB.
ERROR_LOG_SEVERITY = 3  # ONNX Runtime's level that suppresses warnings.


def export_onnx(
    function: ServingFunction,
    example_inputs: ServingInputs,
    max_length: int | None,
    path: Path,
    weight_bytes: int,
) -> ServingFunction:
    """Writes `function` to `path` with jax2onnx, and returns a function that runs that file.

    Args:
        function: The function to export.
        example_inputs: A batch that gives the inputs' names, dtypes and fixed sizes.
        max_length: None if the last axis of each input has a fixed size.
        path: The output file.
        weight_bytes: The size of the weights. From `MAX_EMBEDDED_WEIGHT_BYTES`, they are written
            to a second file beside `path`.

    Raises:
        InputError: jax2onnx or ONNX Runtime is not installed, or an operation is not convertible.
    """
    if not all(map(importlib.util.find_spec, ["jax2onnx", "onnxruntime"])):
        raise InputError(f"to export as ONNX, {INSTALL_INSTRUCTIONS}")
    import jax2onnx
    import onnxruntime

    input_specs = [
        jax.ShapeDtypeStruct(shape, example_inputs[name].dtype)
        for name, shape in get_symbolic_shapes(example_inputs, max_length).items()
    ]
    try:
        jax2onnx.to_onnx(
            lambda *arrays: function(dict(zip(example_inputs, arrays, strict=True))),
            input_specs,
            input_names=list(example_inputs),
            output_names=["logits"],
            return_mode="file",
            output_path=str(path),
            export_mode="web" if weight_bytes < MAX_EMBEDDED_WEIGHT_BYTES else "standard",
        )
    except Exception as error:  # jax2onnx raises many types. Its message names the operation.
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"jax2onnx can't convert this model: {type(error).__name__}: {reason}"
        ) from error
    onnxruntime.set_default_logger_severity(ERROR_LOG_SEVERITY)

    def run_exported_file(inputs: ServingInputs) -> np.ndarray:
        return onnxruntime.InferenceSession(path).run(None, dict(inputs))[0]

    return run_exported_file
