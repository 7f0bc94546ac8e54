"""A target follows exactly the tokens of its generation prompt."""

import pytest
from support.chat import (
    create_workload,
    decode_turns,
    get_decoder,
    get_targets,
    make_assistant,
    make_user,
    read_turns,
    split_documents,
    write_rows,
)
from support.tiny_configs import make_finetune_config, resolve_workload
from support.tiny_models import write_llama_checkpoint


def test_target_does_not_merge_with_last_prompt_token(tmp_path):
    """The tokenizer puts a space before a text's first word, and joins a space to the next word."""
    model = write_llama_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ 'Answer: ' if m.role == 'assistant' }}{{ m.content }}</s>"
        "{% endfor %}{{ 'Answer: ' if add_generation_prompt }}"
    )
    path = write_rows(
        tmp_path / "rows.jsonl", [{"messages": [make_user("city"), make_assistant("Paris")]}]
    )
    workload = resolve_workload(make_finetune_config(model, path))
    ((_, inputs, targets),) = split_documents(workload.mixture()[0][0])
    (turn,) = decode_turns(get_decoder(workload), inputs, targets)
    assert (
        turn.context_ids
        == workload.text_processor.tokenizer.encode(["city</s>Answer: "])[0].tolist()
    )
    assert get_decoder(workload)(inputs) == "city</s>Answer: Paris"


@pytest.mark.slow
def test_smollm2_prompt_ids_match_transformers(tmp_path):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoTokenizer.from_pretrained(name)
    # The second answer starts with newlines, which would merge with the prompt's last token.
    messages = [
        make_user("One?"),
        make_assistant("Één 🙂"),
        make_user("Two?"),
        make_assistant("\n\nTwo."),
    ]
    workload = create_workload(write_rows(tmp_path / "a.jsonl", [{"messages": messages}]), name)
    (source,) = workload.mixture()
    turns = [
        turn
        for _, inputs, targets in split_documents(source[0])
        for turn in decode_turns(reference.decode, inputs, targets)
    ]
    assert get_targets(read_turns(workload)) == ["Één 🙂<|im_end|>\n", "\n\nTwo.<|im_end|>\n"]
    assert sorted((turn.context_ids for turn in turns), key=len) == [
        reference.apply_chat_template(messages[:count], add_generation_prompt=True).input_ids
        for count in (1, 3)
    ]
