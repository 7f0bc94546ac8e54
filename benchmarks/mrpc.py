"""Fine-tuning on MRPC beside transformers' Trainer: entire processes, with a cold compile cache."""

import argparse
import json
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import harness

SUBSET_STEPS = 30


def write_subset(source: Path, destination: Path, row_count: int) -> Path:
    """Copies the first `row_count` training rows, and a tenth as many evaluation rows."""
    for name, count in ("train.tsv", row_count), ("dev.tsv", row_count // 10):
        lines = (source / name).read_bytes().splitlines(keepends=True)
        (destination / name).write_bytes(b"".join(lines[: 1 + count]))
    return destination


def compare_with_trainer(args: argparse.Namespace, data_directory: Path, seed: int) -> None:
    length = {"steps": SUBSET_STEPS} if args.rows else {"epochs": args.epochs}
    settings = {
        "init_from": args.model,
        "seed": seed,
        "data.label": "Quality",
        "data.train": data_directory / "train.tsv",
        "data.eval": data_directory / "dev.tsv",
        "data.text": "#1 String,#2 String",
    }
    seconds, rows = harness.train_with_cold_cache("bert_classify", settings | length)
    scores = f"accuracy {rows[-1]['eval/accuracy']:.4f}, F1 {rows[-1]['eval/f1']:.4f}"
    print(f"seed {seed}, crossbeam: {seconds:.0f} s, {scores}", flush=True)
    if args.alone:
        return
    paddings = ["do_not_pad", "max_length"] if args.padded else ["do_not_pad"]
    for padding in paddings:
        flags = [f"--seed={seed}", f"--padding={padding}", f"--steps={length.get('steps', -1)}"]
        peer = harness.run_timed(
            harness.build_module_command("peers.hf_glue", args.model, data_directory, *flags)
        )
        accuracy = json.loads(peer.last_line)["accuracy"]
        timing = f"{peer.seconds:.0f} s ({peer.seconds / seconds:.2f}x)"
        print(f"  {padding}: {timing}, accuracy {accuracy:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3, help="crossbeam's; Trainer always takes 3")
    parser.add_argument("--alone", action="store_true", help="do not run Trainer")
    parser.add_argument("--rows", type=int, help="train on only this many rows, for 30 steps")
    parser.add_argument("--padded", action="store_true", help="also time Trainer padding to 128")
    args = parser.parse_args()
    hf_hub_download(args.model, "model.safetensors")  # Keeps the download out of the timings.
    data_directory = harness.get_data_path("glue/MRPC")
    with tempfile.TemporaryDirectory() as scratch:
        if args.rows:
            data_directory = write_subset(data_directory, Path(scratch), args.rows)
        for seed in range(args.seeds):
            compare_with_trainer(args, data_directory, seed)


if __name__ == "__main__":
    main()
