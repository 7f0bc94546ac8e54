"""Experts, document masks and fp8, each beside the plain model, on bytes of WikiText-2."""

import argparse
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import harness, pretraining, step_speed
from benchmarks.step_speed import Shape

SHAPE = Shape(layers=4, width=384, heads=6, batch=8, length=256, vocab=256, steps=8)
EXPERT_WIDTH = 768
LLAMA_SETTINGS = {
    "model.positions": "rotary",
    "model.norm": "rms",
    "model.bias": False,
    "model.gated": True,
    "model.activation": "silu",
}


def time_mixtral_step(experts_implementation: str) -> float:
    """Returns the seconds of a training step of transformers' Mixtral."""
    import torch
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=SHAPE.vocab,
        hidden_size=SHAPE.width,
        intermediate_size=EXPERT_WIDTH,
        num_hidden_layers=SHAPE.layers,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=SHAPE.heads,
        experts_implementation=experts_implementation,
        output_router_logits=True,
        use_cache=False,
    )
    model = transformers.MixtralForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    durations = []
    for tokens in torch.randint(SHAPE.vocab, (SHAPE.steps, SHAPE.batch, SHAPE.length)):
        start = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations[2:])


def compare_step_speed() -> None:
    """Times an MoE step, a dense step of equal active width, and Mixtral's faster version."""
    dense = LLAMA_SETTINGS | {"model.mlp_width": 2 * EXPERT_WIDTH}
    sparse = LLAMA_SETTINGS | {"model.mlp_width": EXPERT_WIDTH, "model.experts": 8}
    results = {
        "dense_s": step_speed.time_crossbeam_step(SHAPE, dense),
        "experts_s": step_speed.time_crossbeam_step(SHAPE, sparse),
        "mixtral_s": min(map(time_mixtral_step, ["eager", "grouped_mm"])),
    }
    print(json.dumps(results))


def compare_expert_loss() -> None:
    for seed in range(3):
        dense = {"seed": seed, "model.layers": 1, "tokens": 1e6}
        sparse = dense | {"model.experts": 8, "model.expert_width": 128}
        for name, settings in ("dense", dense), ("experts", sparse):
            result = pretraining.train_on_wikitext("lm_pretrain", settings, use_validation=True)
            print(name, seed, result, flush=True)


def compare_fp8_loss() -> None:
    for precision in "bfloat16", "fp8":
        result = pretraining.train_recipe(2, {"precision": precision}, use_validation=True)
        print(precision, result, flush=True)


def compare_document_masks() -> None:
    """Treats each section as a document, and evaluates on the end of the training text."""
    text = harness.get_data_path("wikitext-2-raw/wiki.test.raw").read_text("utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sections.jsonl")
        sections = filter(str.strip, re.split(r"\n \n = .* = \n \n", text))
        path.write_text("\n".join(json.dumps({"text": section}) for section in sections))
        for seed in range(3):
            for masked in False, True:
                settings = {"data.train": str(path), "data.document_mask": masked, "seed": seed}
                print(masked, seed, pretraining.train_recipe(1, settings), flush=True)


PARTS = {
    "speed": compare_step_speed,
    "experts": compare_expert_loss,
    "fp8": compare_fp8_loss,
    "masks": compare_document_masks,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    PARTS[parser.parse_args().part]()
