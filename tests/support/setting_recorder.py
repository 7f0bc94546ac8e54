"""Records which settings the code really reads, without consulting crossbeam/config/usage.py."""

import contextlib
import dataclasses
import json
import sys

import jax
import pytest

import crossbeam
from crossbeam.config import Config, flatten, override
from crossbeam.config.component import ComponentConfig
from crossbeam.config.metadata import Section
from crossbeam.experiment import assembly, input_pipeline
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.models.transformer import sowing
from crossbeam.runtime.device_mesh import MeshConfig, create_layout
from support import ROOT
from support.datasets import generate_text, write_box_volumes, write_color_images, write_fox_table
from support.tiny_configs import resolve_workload

PREFIXES = {Config: ""} | {
    field.type: f"{field.name}."
    for field in dataclasses.fields(Config)
    if isinstance(field.type, type) and issubclass(field.type, Section)
}
SETTING_NAMES = frozenset(flatten(Config()))
WORKLOADS = [
    "lm on text",
    "lm on responses",
    "lm on chats",
    "lm_dpo",
    "lm_grpo",
    "bert_pretrain",
    "bert_classify",
    "bert_choice",
    "vit",
    "resnet",
    "unet3d",
    "synthesis",
]


def _is_use(frame):
    """Returns False for code that only copies, validates or stores a config."""
    # A property of a config section reads on behalf of its caller.
    while frame.f_code.co_filename.endswith(("_section.py", __file__)) and frame.f_back:
        frame = frame.f_back
    path = frame.f_code.co_filename.removeprefix(str(ROOT))
    is_validation = path.startswith("/crossbeam/config/") or path.endswith("setting_checks.py")
    return path.startswith("/crossbeam/") and not is_validation


@contextlib.contextmanager
def record_reads():
    """Yields the set of the settings that are read, which grows within the `with` block.

    Copying a setting into a `ComponentConfig` is not a read; reading it from there is.
    """
    read_names = set()

    def get_section_attribute(section, field_name):
        name = PREFIXES.get(type(section), "?") + field_name
        if name in SETTING_NAMES and _is_use(sys._getframe(1)):
            read_names.add(name)
        return object.__getattribute__(section, field_name)

    def get_component_attribute(component, field_name):
        name = type(component).get_setting_names().get(field_name)
        if name and _is_use(sys._getframe(1)):
            read_names.add(name)
        return object.__getattribute__(component, field_name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Section, "__getattribute__", get_section_attribute, raising=False)
        patch.setattr(ComponentConfig, "__getattribute__", get_component_attribute, raising=False)
        yield read_names


def compute_length_reward(completion, row):
    return float(len(completion))


def _write_chats(path):
    lines = []
    for index in range(24):
        messages = [
            {"role": "user", "content": f"{index}?"},
            {"role": "assistant", "content": "yes"},
        ]
        lines.append(json.dumps({"messages": messages}))
    path.write_text("\n".join(lines))
    return path


def make_minimal_config(workload, directory):
    """Returns a tiny config of `workload` in which no optional feature is on."""
    text = directory / "prose.txt"
    text.write_text(generate_text(3000))
    chats = _write_chats(directory / "chats.jsonl")
    table = str(write_fox_table(directory))
    transformer = {"model.layers": 1, "model.width": 8, "model.heads": 2}
    on_text = transformer | {"data.train": str(text), "data.seq_len": 32}
    on_table = on_text | {"data.train": table}
    settings = {
        "lm on text": on_text,
        "lm on responses": on_table | {"data.label": "reply"},
        "lm on chats": on_text | {"data.train": str(chats)},
        "lm_dpo": on_table | {"data.text": "text,other,third"},
        "lm_grpo": on_table | {"grpo.reward": compute_length_reward, "grpo.max_tokens": 2},
        "bert_pretrain": on_text,
        "bert_classify": on_table | {"data.label": "label"},
        "bert_choice": on_table | {"data.text": "text,other,third", "data.label": "right"},
        "vit": transformer | {"data.image_size": 8, "model.patch": 4},
        "resnet": {"data.image_size": 8, "model.channels": (4,), "model.depths": (1,)},
        "unet3d": {"data.patch": (8, 8, 8), "model.channels": (2,)},
        "synthesis": {"model.width": 8, "search.budget": 20, "data.weights": (1, 0, 0)},
    }[workload]
    if workload in ("vit", "resnet"):
        settings["data.train"] = str(write_color_images(directory))
    if workload == "unet3d":
        settings["data.train"] = str(write_box_volumes(directory))
    config = crossbeam.Config(workload.partition(" ")[0], batch_size=2)
    return override(config, settings)


def compute_behavior(config):
    """Returns a workload's weight shapes, lowered loss, and first examples. Nothing is compiled."""
    workload = resolve_workload(config)
    layout = create_layout(MeshConfig.from_config(workload.config), jax.devices()[:1])
    setup = RunSetup(workload, layout)
    weight_specs = setup.model_spec.weight_specs
    source = assembly.load_training_data(workload).sources[0]
    example = input_pipeline.read_example(workload, source, 0, True, 0, 0)
    eval_source = assembly.load_eval_source(workload)
    shapes = {path: weight.shape for path, weight in weight_specs.items()}
    behavior = [shapes, setup.microbatch_count, len(source), len(eval_source), repr(example)]
    if config.workload == "synthesis":  # Its batches come from a search, which compiles.
        return behavior
    if workload.capabilities.has_typical_example:
        example = workload.typical_example()

    def compute_loss(weights, batch):
        with sowing.collect_sown_values() as sown_values:
            model = setup.model_spec.build_model(weights, jax.random.key(0))
            return workload.loss(model, batch), sown_values

    batch = workload.collate([example, example])
    return [*behavior, setup.compiler.jit(compute_loss).lower(weight_specs, batch).as_text()]
