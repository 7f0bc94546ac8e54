"""Exports a serving function, with its weights, as serialized StableHLO."""

from pathlib import Path

import jax

from crossbeam.interop.serving_signature import (
    LENGTH_AXIS,
    ServingFunction,
    ServingInputs,
    get_symbolic_shapes,
)

PLATFORMS = ("cpu", "cuda", "tpu")


def export_stablehlo(
    function: ServingFunction, example_inputs: ServingInputs, max_length: int | None, path: Path
) -> ServingFunction:
    """Writes `function` to `path` with `jax.export`, and returns a function that runs that file.

    Args:
        function: The function to export.
        example_inputs: A batch that gives the inputs' names, dtypes and fixed sizes.
        max_length: The upper bound of each input's last axis, or None if that axis is fixed.
        path: The output file.
    """
    scope = jax.export.SymbolicScope([f"{LENGTH_AXIS} <= {max_length}"] if max_length else [])
    input_specs = {}
    for name, shape in get_symbolic_shapes(example_inputs, max_length).items():
        symbolic_shape = jax.export.symbolic_shape(",".join(map(str, shape)), scope=scope)
        input_specs[name] = jax.ShapeDtypeStruct(symbolic_shape, example_inputs[name].dtype)
    jitted_function = jax.jit(lambda **inputs: function(inputs))
    exported = jax.export.export(jitted_function, platforms=PLATFORMS)(**input_specs)
    path.write_bytes(exported.serialize())

    def run_exported_file(inputs: ServingInputs) -> jax.Array:
        return jax.export.deserialize(bytearray(path.read_bytes())).call(**inputs)

    return run_exported_file
