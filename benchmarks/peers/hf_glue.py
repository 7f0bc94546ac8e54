"""Trains transformers' Trainer on MRPC as its GLUE example does, and prints one JSON object."""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import transformers as hf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--padding", choices=["max_length", "do_not_pad"], required=True)
    parser.add_argument("--steps", type=int, default=-1)
    args = parser.parse_args()
    hf.set_seed(args.seed)
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)

    def read_examples(name: str) -> list[dict[str, Any]]:
        with (args.data_directory / name).open(encoding="utf-8-sig") as file:
            _header, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        labels, _, _, first, second = zip(*rows, strict=True)
        encoded = tokenizer(
            list(first), list(second), padding=args.padding, max_length=128, truncation=True
        )
        return [
            {key: values[index] for key, values in encoded.items()} | {"label": int(label)}
            for index, label in enumerate(labels)
        ]

    with tempfile.TemporaryDirectory() as output_directory:
        settings = hf.TrainingArguments(
            output_directory,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=32,
            learning_rate=2e-5,
            num_train_epochs=3,
            max_steps=args.steps,
            seed=args.seed,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
        trainer = hf.Trainer(
            model, settings, train_dataset=read_examples("train.tsv"), processing_class=tokenizer
        )
        trainer.train()
        output = trainer.predict(read_examples("dev.tsv"))
    accuracy = (output.predictions.argmax(-1) == output.label_ids).mean()
    print(json.dumps({"accuracy": float(accuracy)}))


if __name__ == "__main__":
    main()
