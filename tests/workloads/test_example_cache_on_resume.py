"""A resume reads its examples from the cache, even if the run has stored assets since."""

import pytest
from support.chat import write_rows
from support.tiny_configs import make_finetune_config
from support.tiny_models import write_llama_checkpoint

import crossbeam
from crossbeam.workloads.parts import tabular_dataset


def test_first_dpo_resume_reads_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular_dataset, "MIN_CACHED_BYTES", 0)
    rows = [{"prompt": f"the {index}", "chosen": "fox", "rejected": "dog"} for index in range(4)]
    config = make_finetune_config(
        write_llama_checkpoint(tmp_path / "llama"),
        write_rows(tmp_path / "pairs.jsonl", rows),
        workload="lm_dpo",
        data__text="prompt,chosen,rejected",
        batch_size=8,
        steps=1,
    )
    crossbeam.train(config, tmp_path / "run")
    monkeypatch.setattr(
        tabular_dataset.TabularDataset,
        "_read_tables",
        lambda *_: pytest.fail("The rows were read again."),
    )
    assets = crossbeam.load(tmp_path / "run").workload.assets
    assert {"reference.json", "source_digests.json"} <= assets.keys()
    crossbeam.train(config, tmp_path / "run")
