"""FLOP counts, against closed formulas."""

from support.model_setups import load_example_class

from crossbeam.config import Model
from crossbeam.models.transformer.cost import TransformerCost

LAYERS = 2
WIDTH = 16
LENGTH = 32
VOCAB_SIZE = 100
MATMUL_WEIGHT_COUNT = 12 * LAYERS * WIDTH**2 + VOCAB_SIZE * WIDTH
PALM_FLOPS = LENGTH * (6 * MATMUL_WEIGHT_COUNT + 12 * LAYERS * WIDTH * LENGTH)


def test_flops_match_palm_formula():
    cost = TransformerCost(Model(LAYERS, WIDTH, 2), LENGTH, VOCAB_SIZE)
    assert cost.compute_flops() == PALM_FLOPS


def test_flops_include_a_custom_part():
    config = Model(LAYERS, WIDTH, 2, mlp=(None, load_example_class("switch_mlp", "SwitchMLP")))
    # Three more MLPs, the router, and the weighted sum of the experts' outputs.
    extra_flops = 6 * LENGTH * (3 * 8 * WIDTH**2 + 4 * WIDTH + 4 * WIDTH)
    assert TransformerCost(config, LENGTH, VOCAB_SIZE).compute_flops() == PALM_FLOPS + extra_flops


def test_flops_count_only_active_experts():
    length = 8
    config = Model(3, WIDTH, 2, experts=4, shared_experts=1, dense_layers=1)
    dense_flops = TransformerCost(Model(3, WIDTH, 2), length).compute_flops()
    # In each of two layers, two more MLPs and the router.
    extra_flops = 2 * 6 * length * (2 * 8 * WIDTH**2 + 4 * WIDTH)
    assert TransformerCost(config, length).compute_flops() == dense_flops + extra_flops
