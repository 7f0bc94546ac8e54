"""Training, evaluation and restoring give one device's results on every mesh."""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from support import ROOT
from support.runs import read_training_result
from support.sharded_setups import compute_gradients, create_validated_setup, initialize_state
from support.tiny_configs import make_tiny_config
from support.toy_workloads import AugmentedWorkload, PointSource, make_toy_config

import crossbeam
from crossbeam.analysis.inspection import describe_run
from crossbeam.experiment import assembly, memory_estimation, resume
from crossbeam.experiment.input_pipeline import BatchSharder
from crossbeam.experiment.run_setup import RunSetup
from crossbeam.storage.checkpoint.saving import CheckpointManager
from crossbeam.storage.run_directory import RunDirectory
from crossbeam.storage.run_directory_writer import RunDirectoryWriter
from crossbeam.storage.train_state import TrainState

BATCH_SIZE = 32
STEP_COUNT = 20
ACTIVATION_SIZE = BATCH_SIZE * 16 * 32  # The elements of the residual stream.
BASE_SETTINGS = {
    "batch_size": BATCH_SIZE,
    "model__layers": 4,
    "model__width": 32,
    "model__heads": 4,
    "model__init": "gpt2",
    "optimizer__lr": 3e-3,
    "optimizer__clip": 0.1,
}


def get_example_mesh_settings(name, **rule_overrides):
    mesh = crossbeam.get_config(ROOT / f"examples/tensor_parallel_{name}.py").mesh
    rules = dict(mesh.rules) | rule_overrides
    return {"mesh__extra": mesh.extra, "mesh__rules": tuple(rules.items())}


# The device count and the settings of each variant that must match "one_device".
VARIANTS = {
    "data": (8, {}),
    "fsdp": (8, {"mesh__fsdp": 8}),
    "tensor": (4, {"mesh__tensor": 4}),
    "pipeline": (4, {"mesh__pipeline": 4}),
    "data_fsdp_tensor": (8, {"mesh__fsdp": 2, "mesh__tensor": 2, "microbatches": 4}),
    "fsdp_tensor_pipeline": (8, {"mesh__fsdp": 2, "mesh__tensor": 2, "mesh__pipeline": 2}),
    "data_pipeline_scan": (
        8,
        {"mesh__pipeline": 2, "scan": True, "microbatches": 4, "remat": "full"},
    ),
    "2d": (8, get_example_mesh_settings("2d")),
    "2.5d": (8, get_example_mesh_settings("3d", embed=("rows",))),
    "3d": (8, get_example_mesh_settings("3d")),
    "microbatches": (1, {"microbatches": 4}),
    "selective_remat": (1, {"remat": "selective"}),
    "full_remat": (1, {"remat": "full"}),
    "scan": (1, {"scan": True}),
}
ALL_VARIANTS = VARIANTS | {"one_device": (1, {}), "two_devices": (2, {})}


class TrainingResult(NamedTuple):
    setup: RunSetup
    compiled_step: jax.stages.Compiled
    state: TrainState
    losses: np.ndarray
    grad_norms: np.ndarray


def generate_padded_batches(count):
    """Returns rows of every length, so that no two microbatches or devices have the same weight."""
    rng = np.random.default_rng(0)
    tokens = np.cumsum(rng.integers(1, 3, (count, BATCH_SIZE, 17)), axis=-1).astype(np.int32)
    lengths = rng.integers(2, 18, (count, BATCH_SIZE, 1))
    return np.where(np.arange(17) < lengths, tokens, -1)


@functools.cache
def train_variant(name, optimizer="adamw"):
    """Runs `STEP_COUNT` steps with the device count and settings in `ALL_VARIANTS[name]`."""
    device_count, settings = ALL_VARIANTS[name]
    config = make_tiny_config(**BASE_SETTINGS, **settings, optimizer__name=optimizer)
    setup = create_validated_setup(config, device_count)
    compiled_step = memory_estimation.lower_step(setup).compile()
    sharder = BatchSharder(setup.layout, BATCH_SIZE)
    key_data = setup.derive_key_data("step")
    lr_scales = np.linspace(1, 0.05, STEP_COUNT, dtype=np.float32)
    state = initialize_state(setup)
    losses = []
    grad_norms = []
    for lr_scale, batch in zip(lr_scales, generate_padded_batches(STEP_COUNT), strict=True):
        state, metrics = compiled_step(state, sharder.shard_batch(batch), key_data, lr_scale)
        losses.append(float(metrics["loss"]))
        grad_norms.append(float(metrics["grad_norm"]))
    return TrainingResult(setup, compiled_step, state, np.array(losses), np.array(grad_norms))


@functools.cache
def evaluate_variant(name):
    """Returns the trained model's metrics on 37 examples, which no batch size divides."""
    result = train_variant(name)
    examples = list(generate_padded_batches(2).reshape(-1, 17)[:37])
    evaluator = assembly.create_evaluator(result.setup)
    scores = evaluator.compute_scores(result.state.weights, examples)
    return evaluator.summarize_scores(scores, examples)


def test_baseline_learns_with_clipping_active():
    baseline = train_variant("one_device")
    assert baseline.losses[-1] < baseline.losses[0] - 0.5
    assert baseline.grad_norms.min() > BASE_SETTINGS["optimizer__clip"]


@pytest.mark.parametrize("name", VARIANTS)
def test_training_and_evaluation_match_one_device(name):
    # These share one test, since each worker process would otherwise train the variant again.
    actual = train_variant(name)
    expected = train_variant("one_device")
    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-4)
    np.testing.assert_allclose(actual.grad_norms, expected.grad_norms, atol=1e-4)
    assert evaluate_variant(name) == pytest.approx(evaluate_variant("one_device"), abs=1e-4)
    assert evaluate_variant(name)["eval/examples"] == 37


@pytest.mark.parametrize("optimizer", ["muon", "lamb"])
class TestShardedOptimizer:
    def test_losses_match_one_device(self, optimizer):
        actual = train_variant("fsdp_tensor_pipeline", optimizer).losses
        np.testing.assert_allclose(actual, train_variant("one_device", optimizer).losses, atol=1e-4)

    def test_state_is_sharded_over_all_devices(self, optimizer):
        optimizer_state = train_variant("fsdp_tensor_pipeline", optimizer).state.optimizer
        stacked_matrices = [leaf for leaf in jax.tree.leaves(optimizer_state) if leaf.ndim == 3]
        assert stacked_matrices
        assert all(8 * leaf.addressable_data(0).size == leaf.size for leaf in stacked_matrices)


def test_data_parallel_losses_match_plain_pmap_step():
    setup = train_variant("one_device").setup
    schedule = optax.linear_schedule(3e-3, 0.05 * 3e-3, STEP_COUNT - 1)
    adam = optax.adamw(schedule, b2=0.99, weight_decay=0)
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), adam)

    @functools.partial(jax.pmap, axis_name="devices")
    def run_step(weights, optimizer_state, tokens):
        is_target = tokens[:, 1:] >= 0

        def compute_loss(weights):
            logits = setup.model_spec.build_standalone_model(weights)(tokens[:, :-1].clip(0))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].clip(0))
            return losses.sum(where=is_target) / jax.lax.psum(is_target.sum(), "devices")

        loss, grads = jax.lax.psum(jax.value_and_grad(compute_loss)(weights), "devices")
        updates, optimizer_state = optimizer.update(grads, optimizer_state, weights)
        return optax.apply_updates(weights, updates), optimizer_state, loss

    initial_weights = jax.device_get(initialize_state(setup).weights)
    weights, optimizer_state = jax.tree.map(
        lambda leaf: np.stack([leaf] * 8), (initial_weights, optimizer.init(initial_weights))
    )
    batches = generate_padded_batches(STEP_COUNT)
    for batch, actual_loss in zip(batches, train_variant("data").losses, strict=True):
        weights, optimizer_state, loss = run_step(weights, optimizer_state, batch.reshape(8, 4, 17))
        assert actual_loss == pytest.approx(np.asarray(loss)[0], abs=1e-4)


def test_microbatch_count_does_not_change_gradients_of_padded_batch():
    (batch,) = generate_padded_batches(1)
    weights = train_variant("one_device").state.weights
    expected = compute_gradients(train_variant("one_device").setup, weights, batch)
    actual = compute_gradients(train_variant("microbatches").setup, weights, batch)
    for path in expected:
        np.testing.assert_allclose(actual[path], expected[path], atol=1e-6)


def list_collective_sizes(name):
    """Returns the element count of each result of a collective in a variant's step, by opcode."""
    opcodes = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    hlo_text = train_variant(name).compiled_step.as_text()
    sizes = collections.defaultdict(list)
    for result_type, opcode in re.findall(rf"= (.*?) ({opcodes})\(", hlo_text):
        for shape in re.findall(r"\w+\[([\d,]*)\]", result_type):
            sizes[opcode].append(math.prod(map(int, filter(None, shape.split(",")))))
    return sizes


class TestCommunicationVolume:
    def test_data_parallelism_reduces_only_gradients(self):
        parameter_count = train_variant("data").setup.model_spec.parameter_count
        sizes = list_collective_sizes("data")
        assert set(sizes) == {"all-reduce"}
        assert parameter_count <= sum(sizes["all-reduce"]) < parameter_count + 10

    def test_fsdp_gathers_each_weight_at_most_once_per_pass(self):
        parameter_count = train_variant("fsdp").setup.model_spec.parameter_count
        gathered_size = sum(list_collective_sizes("fsdp")["all-gather"])
        assert parameter_count / 2 < gathered_size <= 2 * parameter_count

    def test_tensor_parallelism_reduces_six_activations_per_layer(self):
        # Two in the forward pass; in the backward pass, one for the MLP and each of q, k and v.
        sizes = list_collective_sizes("tensor")
        assert set(sizes) == {"all-reduce"}
        assert max(sizes["all-reduce"]) == ACTIVATION_SIZE
        assert sizes["all-reduce"].count(ACTIVATION_SIZE) <= 4 * 6 + 2

    def test_pipeline_sends_one_microbatch_per_iteration(self):
        # That is one send in each pass. The last stage's output is also distributed once.
        sizes = list_collective_sizes("pipeline")
        assert 2 <= sizes["collective-permute"].count(ACTIVATION_SIZE // 16) <= 3
        assert max(sizes["collective-permute"]) < 1.25 * ACTIVATION_SIZE
        assert "all-gather" not in sizes


def test_fsdp_on_eight_devices_holds_under_a_sixth_of_state():
    sharded_memory = train_variant("fsdp").compiled_step.memory_analysis()
    unsharded_memory = train_variant("one_device").compiled_step.memory_analysis()
    assert sharded_memory.argument_size_in_bytes < unsharded_memory.argument_size_in_bytes / 6


def test_fsdp_initialization_never_holds_unsharded_weights():
    setup = create_validated_setup(make_tiny_config(model__width=256, mesh__fsdp=8), 8)
    initializer = setup.state_factory.create_initializer()
    init_memory = initializer.lower(setup.derive_key_data("weights")).compile().memory_analysis()
    step_memory = memory_estimation.lower_step(setup).compile().memory_analysis()
    peak_bytes = init_memory.output_size_in_bytes + init_memory.temp_size_in_bytes
    assert peak_bytes <= step_memory.argument_size_in_bytes + step_memory.temp_size_in_bytes
    assert peak_bytes < 4 * setup.model_spec.parameter_count


@pytest.fixture(scope="module")
def saved_workdir(tmp_path_factory, text):
    """A run with a checkpoint at step 3, from a mesh with FSDP, tensor and pipeline parallelism."""
    workdir = tmp_path_factory.mktemp("saved")
    _, settings = VARIANTS["fsdp_tensor_pipeline"]
    config = make_tiny_config(
        text, **BASE_SETTINGS, **settings, steps=3, optimizer__schedule="constant"
    )
    crossbeam.train(config, workdir)
    return workdir


@pytest.mark.parametrize(
    "name",
    ["one_device", "two_devices", "fsdp", "tensor", "pipeline", "data_pipeline_scan", "3d"],
    scope="class",
)
class TestRestoreOnOtherMesh:
    @pytest.fixture(scope="class")
    @staticmethod
    def restored(name, saved_workdir, text):
        """The setup, data, state and metadata of `saved_workdir`, restored on the mesh `name`."""
        device_count, settings = ALL_VARIANTS[name]
        config = make_tiny_config(
            text, **BASE_SETTINGS, **settings, steps=4, optimizer__schedule="constant"
        )
        setup = create_validated_setup(config, device_count)
        data = assembly.load_training_data(setup.workload)
        state, metadata = resume.restore_run(setup, data, RunDirectory(saved_workdir), [])
        return setup, data, state, metadata

    def test_state_has_new_shardings(self, restored):
        setup, _, state, _ = restored
        assert jax.tree.map(lambda leaf: leaf.sharding, state) == setup.state_factory.shardings

    def test_state_digest_is_unchanged(self, restored, saved_workdir, tmp_path):
        _, _, state, metadata = restored
        run_directory = RunDirectory(tmp_path)
        manager = CheckpointManager(RunDirectoryWriter(run_directory, None), None)
        run_directory.write_run_files(metadata, {})
        manager.save(state, metadata)
        manager.close()
        assert describe_run(tmp_path)["state_digest"] == describe_run(saved_workdir)["state_digest"]

    def test_next_batch_is_unchanged(self, restored):
        setup, data, state, metadata = restored
        runner = assembly.create_step_runner(setup, data, metadata)
        expected = data.read_examples(runner.data_schedule, 4, range(BATCH_SIZE))
        assert np.array_equal(runner.fetch_batch(state), expected)


@functools.cache
def run_batch_norm_step(device_count):
    """Returns the state and metrics after one FSDP step of a model that names no axes."""
    config = make_toy_config(AugmentedWorkload, mesh__fsdp=device_count)
    setup = create_validated_setup(config, device_count)
    batch = setup.workload.collate([PointSource(8)[index] for index in range(8)])
    sharded_batch = BatchSharder(setup.layout, 8).shard_batch(batch)
    train_step = assembly.create_train_step(setup)
    return train_step(initialize_state(setup), sharded_batch, setup.derive_key_data("step"))


def test_weight_without_named_axes_is_sharded_for_fsdp():
    state, _ = run_batch_norm_step(8)
    assert state.weights["hidden/kernel"].addressable_data(0).shape == (8, 2)


def test_batch_statistics_cover_all_devices():
    state, metrics = run_batch_norm_step(8)
    expected_state, expected_metrics = run_batch_norm_step(1)
    assert metrics["loss"].item() == pytest.approx(expected_metrics["loss"].item(), abs=1e-5)
    np.testing.assert_allclose(
        state.weights["norm/var"], expected_state.weights["norm/var"], atol=1e-5
    )


def test_pipelined_run_with_dropout_resumes_bitwise(tmp_path, text):
    settings = {"mesh__pipeline": 2, "model__dropout": 0.1, "optimizer__schedule": "constant"}
    for name, steps in ("uninterrupted", 12), ("resumed", 7), ("resumed", 12):
        config = make_tiny_config(text, **settings, steps=steps, eval_every=7)
        crossbeam.train(config, tmp_path / name)
    expected = read_training_result(tmp_path / "uninterrupted")
    assert read_training_result(tmp_path / "resumed") == expected
