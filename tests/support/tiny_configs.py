"""Configs and command lines that train in about a second.

Keyword arguments override settings, with two underscores for a dot: `model__layers=1`.
"""

from pathlib import Path

import crossbeam
from crossbeam.config import flatten, override, usage
from support.datasets import write_box_volumes, write_color_images, write_fox_table

TINY_SETTINGS = {
    "steps": 12,
    "batch_size": 8,
    "log_every": 1,
    "data.seq_len": 16,
    "model.layers": 2,
    "model.width": 16,
    "model.heads": 2,
    "model.ngrams": 1,
    "optimizer.name": "adamw",
    "optimizer.lr": 0.01,
}
_BYTE_MODEL_FROM_SCRATCH = {
    "init_from": "",
    "data.tokenizer": "bytes",
    "data.holdout": 0.2,
    "model.dropout": 0.0,
}


def _to_dotted_names(changes):
    return {name.replace("__", "."): value for name, value in changes.items()}


def _format_flags(settings):
    return [f"--config.{name}={value}" for name, value in settings.items()]


def make_tiny_settings(text, changes):
    return TINY_SETTINGS | {"data.train": str(text)} | _to_dotted_names(changes)


def create_config(recipe, data, base, changes):
    """Returns `recipe` with `base`, then `changes`, which may leave a value of `base` unread."""
    config = override(crossbeam.get_config(recipe), make_tiny_settings(data, base), explicit=False)
    return override(config, make_tiny_settings(data, base | changes))


def make_tiny_config(text="", **changes):
    """Returns a tiny language model's config, for the text file `text`."""
    return create_config("lm_tiny", text, {}, changes)


def build_train_args(workdir, text, **changes):
    """Returns the command line that trains `make_tiny_config(text, **changes)`."""
    flags = _format_flags(make_tiny_settings(text, changes))
    return ["train", "--config=lm_tiny", f"--workdir={workdir}", *flags]


def build_toy_train_args(directory, workload="RegressionWorkload", source="", **changes):
    """Returns the command line that trains a toy workload in `directory`/run.

    `workload` names a class of toy_workloads.py, or one that the code in `source` defines.
    """
    config_path = Path(directory, "recipe.py")
    config_path.write_text(
        f"from support.toy_workloads import *\n{source}\n"
        f"def get_config(): return make_toy_config({workload})"
    )
    flags = _format_flags(_to_dotted_names(changes))
    return ["train", f"--config={config_path}", f"--workdir={directory}/run", *flags]


def build_config_flags(recipe, config):
    """Returns the flags that turn `recipe` into `config`."""
    recipe_settings = flatten(crossbeam.get_config(recipe))
    changes = {
        name: value
        for name, value in flatten(config).items()
        if value not in (recipe_settings[name], None) and usage.is_read(config, name)
    }
    return [f"--config={recipe}", *_format_flags(changes)]


def make_table_config(recipe, directory, **changes):
    """Writes `write_fox_table`'s table, and returns a config that trains on it from scratch."""
    base = _BYTE_MODEL_FROM_SCRATCH | {"data.seq_len": 32}
    return create_config(recipe, write_fox_table(directory), base, changes)


def make_classifier_config(path, **changes):
    """Returns a tiny BERT classifier's config, for the table at `path`."""
    base = _BYTE_MODEL_FROM_SCRATCH | {"model.layers": 1}
    return create_config("bert_classify", path, base, changes)


def make_image_config(recipe, directory, **changes):
    """Writes `write_color_images`'s images, and returns a config that trains on them."""
    base = {
        "data.image_size": 8,
        "data.holdout": 0.2,
        "model.layers": 1,
        "model.channels": (8, 16),
        "model.depths": (1, 1),
        "optimizer.warmup": 0,
    }
    return create_config(recipe, write_color_images(directory), base, changes)


def make_volume_config(directory, **changes):
    """Writes `write_box_volumes`'s volumes, and returns a config that trains on them."""
    base = {
        "data.patch": (8, 8, 8),
        "data.holdout": 0.5,
        "model.channels": (4, 8),
        "optimizer.warmup": 0,
    }
    return create_config("unet3d", write_box_volumes(directory), base, changes)


def make_synthesis_config(**changes):
    base = {
        "batch_size": 8,
        "log_every": 1,
        "model.width": 8,
        "search.budget": 300,
        "optimizer.warmup": 0,
        "optimizer.name": "adamw",
        "optimizer.lr": 0.02,
    }
    return override(crossbeam.get_config("synthesis"), base | _to_dotted_names(changes))


def make_finetune_config(source, data, **changes):
    """Returns a config that loads the model `source` and, by default, takes no step on `data`."""
    base = {
        "init_from": str(source),
        "data.train": str(data),
        "data.seq_len": 32,
        "data.holdout": 0,
        "steps": 0,
        "optimizer.warmup": 0,
        "optimizer.lr": 0.02,
    }
    return override(crossbeam.get_config("lm_finetune"), base | _to_dotted_names(changes))


def resolve_workload(config):
    """Returns the workload that `train` would build from `config` for a new run."""
    from crossbeam import workloads

    return workloads.resolve_workload(config)
