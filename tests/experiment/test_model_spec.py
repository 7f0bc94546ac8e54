"""The roles of a model's variables, and the options of the models that a spec builds."""

import jax
import numpy as np
import pytest
from flax import nnx
from support.model_setups import create_setup, load_example_class
from support.tiny_configs import make_finetune_config, make_tiny_config
from support.tiny_models import write_llama_checkpoint
from support.toy_workloads import make_variant_config

import crossbeam
from crossbeam import InputError
from crossbeam.models.roles import EmbeddingParam, Fp8Range


@pytest.fixture(scope="module")
def model_spec():
    """A model whose first layer has an MLP and whose second has experts."""
    config = make_tiny_config(
        "unread.txt",
        precision="fp8",
        scan=True,
        remat="full",
        model__lora_rank=2,
        model__experts=2,
        model__dense_layers=1,
    )
    return create_setup(config).model_spec


def create_zero_weights(model_spec):
    specs = model_spec.weight_specs
    return {path: np.zeros(spec.shape, spec.dtype) for path, spec in specs.items()}


def test_lora_trains_exactly_the_lora_params(model_spec):
    assert model_spec.trainable_paths == model_spec.find_paths(nnx.LoRAParam)


def test_tables_and_routers_are_embedding_params(model_spec):
    expected = [path for path in model_spec.weight_specs if path.endswith("embedding")]
    assert "stack/block1/router/embedding" in expected
    assert model_spec.find_paths(EmbeddingParam) == expected


def test_frozen_matrices_are_stored_in_bfloat16_except_for_routers(model_spec):
    assert model_spec.weight_specs["stack/block/query/kernel"].dtype == "bfloat16"
    assert model_spec.weight_specs["stack/block1/router/embedding"].dtype == "float32"


def test_fp8_ranges_are_stacked_over_the_layers_without_experts(model_spec):
    actual = {path: model_spec.layer_indexes[path] for path in model_spec.find_paths(Fp8Range)}
    expected = {
        f"stack/block/{name}/fp8_range": (0, 1) for name in ("query", "key", "value", "output")
    }
    expected |= {f"stack/block/{name}/fp8_range": (0,) for name in ("up", "down")}
    assert actual == expected


def test_model_has_the_options_of_the_run(model_spec):
    options = model_spec.build_model(create_zero_weights(model_spec)).stack.model_options
    assert (options.scan, options.remat) == (True, "full")


def test_standalone_model_has_no_scan_or_remat(model_spec):
    model = model_spec.build_standalone_model(create_zero_weights(model_spec), "onnx")
    options = model.stack.model_options
    assert (options.scan, options.remat, options.kernels.platform) == (False, "none", "onnx")


@pytest.fixture(scope="module")
def alibi_lora_run(tmp_path_factory, text):
    """A pretrained model, fine-tuned with LoRA and an attention that has a new weight."""
    directory = tmp_path_factory.mktemp("alibi_lora")
    config = make_finetune_config(
        write_llama_checkpoint(directory / "llama"),
        text,
        steps=2,
        model__attention=load_example_class("alibi", "Alibi"),
        model__lora_rank=2,
    )
    return crossbeam.train(config, directory / "run")


def test_weight_of_a_custom_part_is_trained_with_lora(alibi_lora_run):
    paths = alibi_lora_run._setup.model_spec.trainable_paths
    assert {path.rpartition("/")[2] for path in paths} == {"lora_a", "lora_b", "log_slopes"}


def test_hf_export_rejects_the_weight_of_a_custom_part(tmp_path, alibi_lora_run):
    with pytest.raises(InputError, match="no tensor for the weight .*log_slopes"):
        alibi_lora_run.export("hf", tmp_path / "export")


def test_second_model_called_in_a_program_takes_that_programs_options():
    teacher_spec = create_setup(make_tiny_config("unread.txt")).model_spec
    teacher = teacher_spec.build_standalone_model(jax.device_put(create_zero_weights(teacher_spec)))
    setup = create_setup(make_tiny_config("unread.txt", scan=True))
    tokens = np.zeros((1, 16), np.int32)
    program = setup.compiler.jit_with_kernels(lambda _, tokens: teacher(tokens), setup.model_spec)
    assert "stablehlo.while" in program.lower(tokens).as_text()
    assert not teacher.stack.model_options.scan


def test_fp8_range_of_a_linear_layer_built_under_vmap_has_its_leading_axis():
    class Ensemble(crossbeam.MLP):
        def __init__(self, config, rngs):
            super().__init__(config, rngs)

            def create_member(key):
                return crossbeam.Linear(config, 16, 16, ("embed", None), nnx.Rngs(key))

            self.members = nnx.vmap(create_member)(jax.random.split(rngs.params(), 3))
            self.members.kernel.set_metadata(axes=(None, "embed", None))

    config = make_tiny_config("unread.txt", precision="fp8", model__mlp=Ensemble)
    weight_specs = create_setup(config).model_spec.weight_specs
    (path,) = [path for path in weight_specs if path.endswith("members/fp8_range")]
    assert weight_specs[path].shape == (2, 3, 2)


def test_lora_rank_accepts_custom_adapters_that_are_marked_by_name():
    class NamedAdapter(nnx.Module):
        def __init__(self):
            self.lora_a = nnx.Param(jax.numpy.zeros(2))

    config = make_variant_config(model=lambda self, rngs: nnx.Sequential(NamedAdapter()))
    config.model.lora_rank = 2
    model_spec = create_setup(config).model_spec
    model_spec.validate()
    assert list(model_spec.trainable_paths) == ["layers/0/lora_a"]
