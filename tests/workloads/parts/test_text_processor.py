"""The files that a text model exports beside its weights."""

import json

from support.tiny_configs import make_finetune_config, resolve_workload
from support.tiny_models import write_llama_checkpoint


def test_generation_fields_in_config_json_move_to_the_generation_config(tmp_path, text):
    source = write_llama_checkpoint(
        tmp_path / "llama", repetition_penalty=1.5, max_length=20, top_k=50
    )
    (source / "generation_config.json").unlink()
    workload = resolve_workload(make_finetune_config(source, text))
    exported_files = workload.text_processor.export_files({})
    expected = {"bos_token_id": 1, "eos_token_id": 2, "repetition_penalty": 1.5}
    assert json.loads(exported_files["generation_config.json"]) == expected
