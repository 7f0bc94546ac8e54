"""A small and a large job of each workload, in shapes that no recipe has, with synthetic data."""

from pathlib import Path
from typing import NamedTuple, TypedDict

from benchmarks.harness import Settings


class Case(NamedTuple):
    recipe: str
    small: Settings
    large: Settings


class Job(TypedDict):
    """What to train, predict and export. It is passed to a worker process as JSON.

    Attributes:
        input: The input of `predict`: a path, or a prompt.
        options: The keyword arguments of `predict`.
        format: The export format, or "" if the workload has none.
    """

    recipe: str
    settings: Settings
    input: str
    options: dict[str, int]
    format: str


ADAM = {"optimizer.name": "adamw", "optimizer.lr": 1e-3}
BERT = {
    "init_from": "",
    "data.tokenizer": "google-bert/bert-base-uncased",
    "model.vocab_size": 30_592,
}
BERT_CHOICE = BERT | {"data.text": "text,a,b,c"}
LLAMA = {
    "model.kv_heads": 4,
    "model.mlp_width": 2816,
    "model.gated": True,
    "model.positions": "rotary",
    "model.norm": "rms",
    "model.activation": "silu",
    "model.bias": False,
}


def make_transformer_settings(layers: int, width: int, heads: int, batch_size: int) -> Settings:
    return {
        "model.layers": layers,
        "model.width": width,
        "model.heads": heads,
        "batch_size": batch_size,
    }


def make_text_settings(
    layers: int, width: int, heads: int, batch_size: int, seq_len: int
) -> Settings:
    return make_transformer_settings(layers, width, heads, batch_size) | {"data.seq_len": seq_len}


def make_resnet_settings(
    batch_size: int, image_size: int, channels: tuple[int, ...], depths: tuple[int, ...]
) -> Settings:
    return ADAM | {
        "model.width": channels[0],
        "model.channels": channels,
        "model.depths": depths,
        "data.image_size": image_size,
        "batch_size": batch_size,
    }


CASES = {
    "lm": Case(
        "gpt2_small",
        make_text_settings(3, 192, 3, 10, 96),
        LLAMA | make_text_settings(5, 1024, 16, 2, 512),
    ),
    "bert_pretrain": Case(
        "bert_pretrain",
        BERT | ADAM | make_text_settings(3, 96, 3, 24, 48),
        BERT | ADAM | make_text_settings(6, 512, 8, 6, 160),
    ),
    "bert_classify": Case(
        "bert_classify",
        BERT | make_text_settings(3, 160, 5, 12, 64),
        BERT | make_text_settings(7, 640, 10, 8, 160),
    ),
    "bert_choice": Case(
        "bert_choice",
        BERT_CHOICE | make_text_settings(3, 160, 5, 4, 64),
        BERT_CHOICE | make_text_settings(7, 640, 10, 4, 96),
    ),
    "vit": Case(
        "vit",
        ADAM | make_transformer_settings(3, 96, 3, 48) | {"model.patch": 6, "data.image_size": 48},
        ADAM
        | make_transformer_settings(8, 512, 8, 12)
        | {"model.patch": 16, "model.mlp_width": 2048, "data.image_size": 160},
    ),
    "resnet": Case(
        "resnet",
        make_resnet_settings(40, 56, (24, 48, 96), (2, 2, 2)),
        make_resnet_settings(12, 160, (64, 128, 256, 512), (2, 3, 4, 2)),
    ),
    "unet3d": Case(
        "unet3d",
        ADAM | {"model.channels": (12, 24, 48), "data.patch": (24, 40, 24)},
        ADAM | {"model.channels": (24, 48, 96, 192), "data.patch": (48, 64, 48), "batch_size": 1},
    ),
    "synthesis": Case(
        "synthesis",
        {"model.width": 32, "batch_size": 8, "search.budget": 1000},
        {"model.width": 96, "batch_size": 24, "search.budget": 4000},
    ),
}
EXPORT_FORMATS = {"unet3d": "stablehlo", "synthesis": ""}  # The others are exported as "hf".


def create_job(name: str, is_large: bool, scratch: Path) -> Job:
    """Writes the data of the case `name` to `scratch`, and returns its job."""
    case = CASES[name]
    settings = case.large if is_large else case.small
    scale = 10 if is_large else 1
    train_path, eval_path, prediction_input = _write_data(name, settings, scale, scratch)
    run_settings = {
        "data.train": str(train_path),
        "data.eval": str(eval_path),
        "optimizer.schedule": "constant",
        "steps": 6 if is_large else 16,
        "log_every": 1,
    }
    return Job(
        recipe=case.recipe,
        settings=settings | run_settings,
        input=str(prediction_input),
        options={"max_tokens": 64} if name == "lm" else {},
        format=EXPORT_FORMATS.get(name, "hf"),
    )


def get_prediction_input(job: Job) -> Path | str:
    """Returns the job's input as `Run.predict` takes it, where a file is a `Path`."""
    path = Path(job["input"])
    return path if path.exists() else job["input"]


def _write_data(
    name: str, settings: Settings, scale: int, scratch: Path
) -> tuple[Path | str, Path | str, Path | str]:
    """Returns the training data, the evaluation data and the input of `predict`."""
    # Imported here so that the worker processes, whose start-up is timed, skip nibabel and Pillow.
    from benchmarks import synthetic_data

    eval_count = 4 * settings.get("batch_size", 1)
    seq_len = settings.get("data.seq_len", 0)
    if name in ("lm", "bert_pretrain"):
        train_path = synthetic_data.write_text(scratch / "a.txt", 10**6 * scale)
        eval_path = synthetic_data.write_text(scratch / "b.txt", 2 * eval_count * seq_len, seed=1)
        return train_path, eval_path, "Once upon a time" if name == "lm" else "It is a [MASK] day."
    if name.startswith("bert"):
        train_path = synthetic_data.write_table(scratch / "a.csv", 2000 * scale, seq_len // 3)
        eval_path = synthetic_data.write_table(scratch / "b.csv", eval_count, seq_len // 3, seed=1)
        return train_path, eval_path, eval_path
    if name == "unet3d":
        shape = tuple(side + 16 for side in settings["data.patch"])
        train_path = synthetic_data.write_volumes(scratch / "a", 3 * scale, shape)
        eval_path = synthetic_data.write_volumes(scratch / "b", 1, shape, seed=1)
        return train_path, eval_path, eval_path / "case_00000/imaging.nii"
    if name == "synthesis":
        table_path = scratch / "names.csv"
        table_path.write_text("name,loud\nada,ADA\nbob,BOB\ncy,\n")
        return "", "", table_path
    side = settings["data.image_size"]
    train_path = synthetic_data.write_images(scratch / "a", 500 * scale, side)
    eval_path = synthetic_data.write_images(scratch / "b", eval_count, side, seed=1)
    return train_path, eval_path, eval_path
