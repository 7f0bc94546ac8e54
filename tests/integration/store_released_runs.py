"""Usage: store_released_runs.py DIRECTORY NAME...

Stores a small run for each NAME, and the losses of the steps that would follow it. This script
runs in a checkout of an old release, so it uses that release's `crossbeam` and `support` modules.
"""

import csv
import json
import shutil
import sys
from pathlib import Path

import support

import crossbeam

root = Path(sys.argv[1])
text = root / "prose.txt"
text.write_text(support.prose(6000))
SMALL_SETTINGS = {
    "optimizer__schedule": "constant",
    "steps": 3,
    "model__layers": 1,
    "model__width": 8,
}


def make_table_config(recipe, **changes):
    return support.tiny_table_recipe(
        recipe, root, **{"data__seq_len": 16} | SMALL_SETTINGS | changes
    )


GRPO_RECIPE = """
import crossbeam
from crossbeam.config import override


def count_vowels(completion, row):
    return sum(character in "aeiou" for character in completion)


def get_config():
    config = override(crossbeam.get_config("lm_tiny"), {settings!r})
    config.grpo.reward = count_vowels
    return config
"""


def create_post_training_recipes():
    """Returns the configs of a chat, a DPO and a GRPO run. The last two start from the lm run."""
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"{n}?"},
                {"role": "assistant", "content": "Yes"},
            ]
        }
        for n in range(40)
    ]
    (root / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    pairs = [(f"{n} the", " fox", " dog") for n in range(40)]
    support.write_table(root / "pairs.csv", pairs, "prompt,chosen,rejected")
    support.write_table(root / "prompts.csv", [pair[:1] for pair in pairs], "prompt")
    common = LM_SETTINGS | {"init_from": str(root / "lm"), "data__holdout": 0.2}
    grpo = {"workload": "lm_grpo", "data__text": "prompt", "grpo__max_tokens": 4}
    settings = support.settings(root / "prompts.csv", common | grpo)
    (root / "grpo.py").write_text(GRPO_RECIPE.format(settings=settings))
    return {
        "chat": support.tiny(
            root / "chats.jsonl", **SMALL_SETTINGS, data__seq_len=32, data__holdout=0.2
        ),
        "dpo": support.tiny(
            root / "pairs.csv", **common, workload="lm_dpo", data__text="prompt,chosen,rejected"
        ),
        "grpo": crossbeam.get_config(root / "grpo.py"),
    }


LM_SETTINGS = SMALL_SETTINGS | {"model__layers": 2, "model__gated": True, "optimizer__name": "muon"}
RECIPES = {
    "lm": support.tiny(text, **LM_SETTINGS),
    "lm_finetune": make_table_config(
        "lm_finetune", data__label="reply", model__lora_rank=2, optimizer__frozen="block/key/lora"
    ),
    "bert_pretrain": make_table_config("bert_pretrain", data__train=text, model__dropout=0.1),
    "bert_classify": make_table_config(
        "bert_classify", model__dropout=0.1, keep_float32="block/up"
    ),
    "bert_regress": make_table_config("bert_classify", data__label="score", optimizer__name="lamb"),
    "bert_choice": make_table_config(
        "bert_choice", data__text="text,other,third", data__label="right"
    ),
    "vit": support.tiny_image_recipe(
        "vit", root, model__mlp_width=8, optimizer__ema=0.5, **SMALL_SETTINGS
    ),
    "resnet": support.tiny_image_recipe(
        "resnet", root, **SMALL_SETTINGS, model__channels=(4,), model__depths=(1,)
    ),
    "unet3d": support.tiny_volume_recipe(root, **SMALL_SETTINGS, model__channels=(2, 4)),
    "synthesis": support.tiny_synthesis_recipe(**SMALL_SETTINGS),
}
# Older releases have no post-training workloads.
if {"chat", "dpo", "grpo"} & set(sys.argv[2:]):
    RECIPES |= create_post_training_recipes()
# Makes the rows distinct, since releases split duplicate rows differently.
header, *rows = csv.reader((root / "table.csv").open())
with (root / "table.csv").open("w") as file:
    csv.writer(file).writerows(
        [header, *([f"{number} {row[0]}", *row[1:]] for number, row in enumerate(rows))]
    )

for name in sys.argv[2:]:
    config = RECIPES[name]
    crossbeam.train(config, root / name, log_level="error")
    longer = shutil.copytree(root / name, root / f"{name}-longer")
    config.steps = 5
    losses = crossbeam.train(config, longer, log_level="error").metrics["train/loss"].tolist()
    (root / f"{name}.json").write_text(json.dumps(losses))
