"""Transforms that change which variables a constructed model has, as its options require."""

from flax import nnx

from crossbeam.models.layers import Linear
from crossbeam.models.options import ModelOptions
from crossbeam.models.transformer.stack import Stack


def apply_transforms(model: nnx.Module, options: ModelOptions) -> None:
    """Applies `options.keeps_ties` and `options.fp8` to `model`, in place."""
    if not options.keeps_ties:
        for _, module in list(nnx.iter_modules(model)):
            if isinstance(module, Stack):
                module.untie_weights()
    if options.fp8:
        add_fp8_ranges(model)


def add_fp8_ranges(model: nnx.Module) -> None:
    """Makes each `Linear` of `model` multiply in fp8 during training, except for experts."""
    modules = dict(nnx.iter_modules(model))
    stack_paths = [path for path, module in modules.items() if isinstance(module, Stack)]
    for path, module in modules.items():
        if any(_is_inside(path, stack_path) for stack_path in stack_paths):
            continue
        if isinstance(module, Stack):
            module.transform_layers(add_fp8_ranges)
        elif isinstance(module, Linear):
            module.add_fp8_range()


def _is_inside(path: tuple[object, ...], parent_path: tuple[object, ...]) -> bool:
    return len(path) > len(parent_path) and path[: len(parent_path)] == parent_path
