"""Runs a job of `stages` in eager PyTorch with transformers' models. Arguments: JOB_JSON WORKDIR.

It validates no input, checkpoint or export, and its step times exclude building the batch. The job
is read at import, so that only the libraries that it needs count as its start-up.
"""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import crossbeam
from benchmarks.peers import torch_models
from crossbeam.config import Config, override, validate_config

JOB = json.loads(sys.argv[1])
WORKDIR = Path(sys.argv[2])
CONFIG: Config = validate_config(override(crossbeam.get_config(JOB["recipe"]), JOB["settings"]))
DATA = CONFIG.data
BATCH_SIZE = CONFIG.batch_size
if CONFIG.workload == "unet3d":
    import nibabel
    from monai.inferers import sliding_window_inference
else:
    import transformers as hf
    import transformers.modeling_utils  # Otherwise this import would be timed as reading data.
    from PIL import Image


class Task:
    """A workload's stages. A subclass defines `read_examples` and `collate`."""

    memory_format = torch.contiguous_format

    def make_loss_function(self, model: Any, examples: list[Any]) -> Any:
        """Collates `examples`, and returns a function that computes their loss."""
        batch = self.collate(examples)
        return lambda: model(**batch).loss

    def evaluate(self, model: Any, examples: list[Any]) -> None:
        for first in range(0, len(examples), BATCH_SIZE):
            self.make_loss_function(model, examples[first : first + BATCH_SIZE])().item()

    def predict(self, model: Any, model_input: str) -> None:
        self.evaluate(model, self.read_examples(model_input))

    def export(self, model: Any) -> None:
        model.save_pretrained(f"{WORKDIR}.out")


class TextTask(Task):
    def __init__(self) -> None:
        self.tokenizer = hf.AutoTokenizer.from_pretrained(DATA.tokenizer)

    def read_examples(self, path: str) -> list[Any]:
        text = Path(path).read_text()
        pieces = self.tokenizer(
            [text[i : i + 2**16] for i in range(0, len(text), 2**16)], verbose=False
        )
        return list(
            torch.from_numpy(np.concatenate(pieces["input_ids"])).unfold(
                0, DATA.seq_len, DATA.seq_len
            )
        )

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        tokens = torch.stack(examples)
        if CONFIG.workload == "lm":
            return {"input_ids": tokens, "labels": tokens}
        masked = torch.rand(tokens.shape) < 0.15
        inputs = {"input_ids": tokens.masked_fill(masked, self.tokenizer.mask_token_id)}
        return inputs | {
            "labels": tokens.masked_fill(~masked, -100),
            "next_sentence_label": tokens[:, 0] % 2,
        }

    def predict(self, model: Any, model_input: str) -> None:
        inputs = self.tokenizer(model_input, return_tensors="pt")
        if count := JOB["options"].get("max_tokens"):
            model.generate(
                **inputs, min_new_tokens=count, max_new_tokens=count, do_sample=True, top_k=0
            )
        else:
            model(**inputs)


class TableTask(TextTask):
    def read_examples(self, path: str) -> list[Any]:
        with open(path) as file:
            rows = list(csv.DictReader(file))
            (first, *choices) = DATA.text.split(",")
        if choices:
            texts = [(row[first], row[choice]) for row in rows for choice in choices]
        else:
            texts = [row[first] for row in rows]
        ids = self.tokenizer(texts, truncation=True, max_length=DATA.seq_len)["input_ids"]
        texts_per_row = len(choices) or 1
        return [
            (ids[index * texts_per_row : (index + 1) * texts_per_row], int(row["label"]))
            for index, row in enumerate(rows)
        ]

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        padded = self.tokenizer.pad(
            {"input_ids": [row for rows, _ in examples for row in rows]}, return_tensors="pt"
        )
        inputs = {
            name: ids.unflatten(0, (len(examples), -1)).squeeze(1) for name, ids in padded.items()
        }
        return inputs | {"labels": torch.tensor([label for _, label in examples])}

    predict = Task.predict


class ImageTask(Task):
    memory_format = torch.channels_last

    def read_examples(self, path: str) -> list[Any]:
        return sorted(Path(path).glob("*/*.jpg"))

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        pixels = np.stack([Image.open(file).resize([DATA.image_size] * 2) for file in examples])
        labels = torch.tensor(["abc".index(file.parent.name) for file in examples])
        return {
            "pixel_values": torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1,
            "labels": labels,
        }


class VolumeTask(Task):
    memory_format = torch.channels_last_3d

    def load_volume(self, path: Path) -> torch.Tensor:
        voxels = torch.from_numpy(nibabel.load(path).get_fdata(dtype=np.float32))
        return (voxels - voxels.mean()) / voxels.std() if path.stem == "imaging" else voxels.long()

    def read_examples(self, path: str) -> list[Any]:
        return [
            [self.load_volume(file) for file in sorted(case.iterdir())]
            for case in sorted(Path(path).iterdir())
        ]

    def make_loss_function(self, model: Any, examples: list[Any]) -> Any:
        image, mask = (
            torch.stack(volumes)[:, *map(slice, DATA.patch)]
            for volumes in zip(*examples, strict=True)
        )
        return lambda: torch_models.Loss(model, 0)(
            image[:, None].contiguous(memory_format=self.memory_format), mask
        )

    def evaluate(self, model: Any, examples: list[Any]) -> None:
        for image, *_ in examples:
            sliding_window_inference(
                image[None, None], DATA.patch, 1, model, DATA.overlap, "gaussian"
            ).argmax(1)

    def predict(self, model: Any, model_input: str) -> None:
        self.evaluate(model, [[self.load_volume(Path(model_input))]])

    def export(self, model: Any) -> None:
        torch.export.save(
            torch.export.export(model, (torch.zeros(2, 1, *DATA.patch),)), f"{WORKDIR}.pt2"
        )


def create_task_and_model() -> tuple[Any, Any]:
    task_types = {
        "lm": TextTask,
        "bert_pretrain": TextTask,
        "vit": ImageTask,
        "resnet": ImageTask,
        "unet3d": VolumeTask,
    }
    task: Any = task_types.get(CONFIG.workload, TableTask)()
    return task, torch_models.build_model(CONFIG, 3).to(memory_format=task.memory_format)


def main() -> None:
    print("Reading the data", flush=True)
    task, model = create_task_and_model()
    train_examples = task.read_examples(DATA.train)
    eval_examples = task.read_examples(DATA.eval)
    print(f"Starting {WORKDIR}", flush=True)
    optimizer = torch_models.create_optimizer(model, CONFIG)
    if WORKDIR.exists():
        model.load_state_dict(torch.load(WORKDIR / "model.pt"))
        optimizer.load_state_dict(torch.load(WORKDIR / "optimizer.pt"))
    print("Ready to step", flush=True)
    WORKDIR.mkdir(exist_ok=True)
    with (WORKDIR / "metrics.jsonl").open("a") as log:
        for indices in np.random.default_rng(0).integers(
            len(train_examples), size=(CONFIG.steps, BATCH_SIZE)
        ):
            compute_loss = task.make_loss_function(
                model, [train_examples[index] for index in indices]
            )
            start = time.perf_counter()
            torch_models.apply_loss(compute_loss(), model, optimizer, CONFIG)
            print(json.dumps({"perf/step_s": time.perf_counter() - start}), file=log)
    print("Evaluating", flush=True)
    torch.set_grad_enabled(False)
    task.evaluate(model.eval(), eval_examples)
    print("step 1/1: eval/loss", flush=True)
    torch.save(model.state_dict(), WORKDIR / "model.pt")
    torch.save(optimizer.state_dict(), WORKDIR / "optimizer.pt")
    print("Finished", flush=True)
    model.load_state_dict(torch.load(WORKDIR / "model.pt"))
    print("Loaded", flush=True)
    task.predict(model, JOB["input"])
    print("Predicted", flush=True)
    task.export(model)
    print("Exported", flush=True)


if __name__ == "__main__":
    main()
