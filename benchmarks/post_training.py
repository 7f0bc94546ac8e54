"""LoRA, DPO and generation on SmolLM2-135M-Instruct, beside TRL and transformers."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK = 8
NEW_TOKEN_COUNT = 64


def read_wikitext_words() -> list[str]:
    return harness.get_data_path("wikitext-2-raw/wiki.test.raw").read_text("utf-8").split()


def write_conversations(path: Path, method: str, row_count: int) -> Path:
    """Writes chats or preference pairs whose messages are spans of WikiText-2 of uneven length."""
    words = read_wikitext_words()
    rng = random.Random(0)

    def sample_turn(role: str, max_words: int) -> list[dict[str, str]]:
        start = rng.randrange(len(words) - max_words)
        content = " ".join(words[start : start + rng.randint(5, max_words)])
        return [{"role": role, "content": content}]

    rows = []
    for _ in range(row_count):
        prompt = sample_turn("user", 40)
        chosen = sample_turn("assistant", 110)
        rejected = sample_turn("assistant", 110)
        if method == "dpo":
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        else:
            rows.append({"messages": prompt + chosen})
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def compare_training(
    method: str, row_count: int, dtypes: list[str], flags: list[str], scratch: Path
) -> None:
    """Times one epoch with empty caches. Both sides take about as many tokens in a step."""
    table = write_conversations(scratch / "table.jsonl", method, row_count)
    settings = {"init_from": MODEL, "data.train": table, "data.holdout": 0, "epochs": 1}
    settings |= {"batch_size": 4, "model.lora_rank": LORA_RANK if method == "lora" else 0}
    recipe, peer_batch_size = ("lm_dpo", 4) if method == "dpo" else ("lm_finetune", 8)
    commands = {"crossbeam": harness.build_train_command(recipe, scratch / "run", settings) + flags}
    for dtype in dtypes:
        commands[f"TRL in {dtype}"] = harness.build_module_command(
            "peers.trl_trainer", method, table, dtype, peer_batch_size
        )
    for name, command in commands.items():
        start = time.perf_counter()
        peak = harness.measure_peak_memory(command, CROSSBEAM_CACHE=scratch / "cache")
        print(f"{name}: {time.perf_counter() - start:.0f} s, {peak / 1e9:.1f} GB", flush=True)


def compare_generation(scratch: Path) -> None:
    """Times greedy decoding in float32: a first call, which compiles, and a second."""
    import torch
    import transformers

    import crossbeam

    settings = {"init_from": MODEL, "steps": 0, "data.holdout": 0, "optimizer.name": "sgd"}
    settings |= {"data.train": write_conversations(scratch / "table.jsonl", "lora", 4)}
    harness.run_timed(harness.build_train_command("lm_finetune", scratch / "run", settings))
    run = crossbeam.load(scratch / "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")

    def generate_with_crossbeam(prompts: list[str]) -> list[str]:
        table = run.predict(prompts, max_tokens=NEW_TOKEN_COUNT, temperature=0, chat=False)
        return list(table.response)

    def generate_with_transformers(prompts: list[str]) -> list[str]:
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=NEW_TOKEN_COUNT, do_sample=False)
        return tokenizer.batch_decode(tokens[:, -NEW_TOKEN_COUNT:], skip_special_tokens=True)

    generators = {"crossbeam": generate_with_crossbeam, "transformers": generate_with_transformers}
    words = read_wikitext_words()
    for prompt_count in 16, 1:
        prompts = [" ".join(words[100 * index :][: 30 - index]) for index in range(prompt_count)]
        responses = {}
        for name, generate in generators.items():
            for _ in range(2):
                start = time.perf_counter()
                responses[name] = generate(prompts)
                print(f"{prompt_count} prompt(s), {name}: {time.perf_counter() - start:.1f} s")
        is_equal = responses["crossbeam"] == responses["transformers"]
        print("The texts are equal." if is_equal else "The texts differ.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["lora", "dpo", "generation"])
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"], help="TRL's dtypes")
    args, crossbeam_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "generation":
            compare_generation(Path(scratch))
        else:
            compare_training(args.part, args.rows, args.dtypes, crossbeam_flags, Path(scratch))


if __name__ == "__main__":
    main()
