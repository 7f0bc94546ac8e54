"""Every chat template that TRL ships, against transformers' prompts and TRL's DPO sequences."""

import collections
import copy
import json
import random
import re

import pytest
from support.chat import (
    DPO_SETTINGS,
    create_workload,
    decode_turns,
    get_decoder,
    get_template_directory,
    save_tokenizer,
    split_documents,
    write_rows,
)

from crossbeam import InputError

pytestmark = pytest.mark.slow

TRL_VERSION = "1.21.1"
# For 220 templates, each row as JSON lines and as Parquet.
EXPECTED_CHAT_COUNTS = {
    "correct": 2066,
    "tool_calls not rendered": 256,
    "reasoning_content not rendered": 210,
    "tools not rendered": 40,
    "the template raises": 28,
    "reasoning follows a closed prefill": 20,
    "reasoning_content follows a closed prefill": 20,
}
EXPECTED_PAIR_COUNTS = {
    "correct": 1292,
    "correct, where TRL's sequence doesn't start with the generation prompt": 308,
    "tool_calls not rendered": 130,
    "tools not rendered": 20,
    "the template raises": 10,
}
VOCABULARY = ["river", "café", "stone", "wind", "42", "lamp", "北", "green"]
# Each text starts with a unique label, whose first letter is that of its role.
INPUT_LABEL = re.compile(r"\b[SUT]x\d+x")
# What TRL's sequence and a target may differ by, at the end of a turn.
TURN_SUFFIX = (
    r"\s*(<\|(eos|user|observation)\|>|<\|start_header_id\|>assistant<\|end_header_id\|>\s*)?"
)


def create_tool(name, parameter, parameter_type):
    properties = {parameter: {"type": parameter_type, "description": f"The {parameter}."}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [create_tool("get_tide", "port", "string"), create_tool("dim_lamp", "level", "integer")]


class MessageFactory:
    """Creates messages with random, uniquely labelled texts."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def create_text(self, label):
        random_terms = self.rng.choices(VOCABULARY, k=self.rng.randint(1, 4))
        return f"{label}x{self.rng.randrange(10**6)}x {' '.join(random_terms)}."

    def create_message(self, role, **fields):
        return {"role": role, "content": self.create_text(role[0].upper()), **fields}

    def create_exchanges(self, count):
        return [self.create_message(role) for _ in range(count) for role in ("user", "assistant")]

    def create_calls(self, count, content=""):
        """Returns an assistant message with `count` calls, and their results."""
        functions = [
            {"name": "get_tide", "arguments": {"port": f"Hull{self.rng.randrange(999)}"}},
            {"name": "dim_lamp", "arguments": {"level": self.rng.randrange(10**4, 10**5)}},
        ]
        calls = [
            {
                "id": f"id{self.rng.randrange(10**6, 10**7)}",
                "type": "function",
                "function": function,
            }
            for function in functions[:count]
        ]
        results = [
            self.create_message("tool", name=call["function"]["name"], tool_call_id=call["id"])
            for call in calls
        ]
        return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def create_inline_reasoning(self):
        content = f"<think>\n{self.create_text('R')}\n</think>\n\n{self.create_text('A')}"
        return {"role": "assistant", "content": content}

    def create_reasoning(self):
        return self.create_message("assistant", reasoning_content=self.create_text("R"))


def create_conversations():
    """Returns rows that cover system prompts, many turns, reasoning and tool calls."""
    factory = MessageFactory(0)
    create = factory.create_message
    return [
        {"messages": [create("system"), *factory.create_exchanges(2)]},
        {"messages": factory.create_exchanges(7)},  # This exceeds `WINDOW_TURNS`.
        {
            "messages": [
                *(create("user"), factory.create_reasoning()),
                *(create("user"), factory.create_reasoning()),
            ]
        },
        {
            "messages": [
                *(create("user"), factory.create_inline_reasoning()),
                *(create("user"), factory.create_inline_reasoning()),
            ]
        },
        {
            "messages": [
                *(create("system"), create("user"), *factory.create_calls(1), create("assistant")),
                *factory.create_exchanges(1),
            ],
            "tools": TOOLS,
        },
        {
            "messages": [
                create("user"),
                *factory.create_calls(2, content=None),
                create("assistant"),
            ],
            "tools": TOOLS,
        },
    ]


def create_pairs():
    """Returns DPO rows with explicit and implicit prompts, several turns and tool calls."""
    factory = MessageFactory(1)
    create = factory.create_message
    history = [*factory.create_exchanges(1), create("user")]
    return [
        {
            "prompt": [create("system"), create("user")],
            "chosen": [create("assistant")],
            "rejected": [create("assistant")],
        },
        {"chosen": [*history, create("assistant")], "rejected": [*history, create("assistant")]},
        {
            "prompt": [create("user")],
            "chosen": [create("assistant"), *factory.create_exchanges(1)],
            "rejected": [create("assistant")],
        },
        {
            "prompt": [create("user")],
            "chosen": factory.create_calls(1)[:1],
            "rejected": [create("assistant")],
            "tools": TOOLS,
        },
    ]


def convert_arguments_to_text(messages):
    converted = copy.deepcopy(messages)
    for message in converted:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return converted


def convert_null_content(messages):
    return [message | {"content": message["content"] or ""} for message in messages]


def convert_content_to_parts(messages):
    return [
        message | {"content": [{"type": "text", "text": message["content"] or ""}]}
        for message in messages
    ]


class TransformersReference:
    """Renders and tokenizes with transformers, for one template."""

    def __init__(self, tokenizer, source):
        self.tokenizer = tokenizer
        self.source = source
        self.prompts = {}

    def render(self, messages, tools):
        return self.tokenizer.apply_chat_template(
            messages, tools, chat_template=self.source, tokenize=False
        )

    def convert_messages(self, messages, tools):
        """Returns `messages` unchanged if possible, or else in the format that the template reads."""
        conversions = convert_null_content, convert_arguments_to_text, convert_content_to_parts
        for convert in list, *conversions:
            try:
                text = self.render(convert(messages), tools)
            except Exception:
                continue
            if all(message["content"] in text for message in messages if message["role"] == "user"):
                return convert(messages)
        raise AssertionError("transformers can't render the conversation")

    def encode_prompt(self, messages, tools):
        key = json.dumps(messages)
        if key not in self.prompts:
            self.prompts[key] = self.tokenizer.apply_chat_template(
                messages, tools, chat_template=self.source, add_generation_prompt=True
            )["input_ids"]
        return self.prompts[key]


def get_expected_texts(message):
    """Returns everything in an assistant message that its target must hold."""
    texts = re.split("</?think>", message["content"] or "")
    texts.append(message.get("reasoning_content", ""))
    for call in message.get("tool_calls", []):
        texts += [call["function"]["name"], *map(str, call["function"]["arguments"].values())]
    return [text.strip() for text in texts]


def assert_turns(reference, messages, tools, turns, first_index=0):
    """Asserts that `turns` are exactly the assistant's, from `first_index` on."""
    converted = reference.convert_messages(messages, tools)
    indices = [
        index
        for index in range(first_index, len(messages))
        if messages[index]["role"] == "assistant"
    ]
    assert len(turns) == len(indices)
    for index in indices:
        prompt = reference.encode_prompt(converted[:index], tools)
        targets = [turn.target for turn in turns if turn.context_ids == prompt]
        assert len(targets) == 1, (index, reference.tokenizer.decode(prompt), turns)
        assert not INPUT_LABEL.search(targets[0])
        assert not targets[0].endswith(reference.tokenizer.decode(prompt[-3:]))
        for text in get_expected_texts(messages[index]):
            assert text in targets[0]
    contexts = "".join(turn.context for turn in turns)
    for message in messages:
        if message["role"] != "assistant":
            assert INPUT_LABEL.match(message["content"])[0] in contexts


def get_rejection_cause(error):
    message = str(error)
    if match := re.search("doesn't render the (.*?) of ", message):
        if "after its generation prompt" in message:
            return f"{match[1]} follows a closed prefill"
        return f"{match[1]} not rendered"
    if "can't render" in message:
        return "the template raises"
    assert "no special token" in message, message
    return "no end token"


def assert_rejection_is_justified(reference, row, error):
    """Asserts that transformers too fails on the row, or omits a part of it."""
    if "closed prefill" in get_rejection_cause(error):
        prompt = reference.encode_prompt(row["messages"][:1], None)
        assert re.search(r"(</think>|<channel\|>)\s*$", reference.tokenizer.decode(prompt))
        return
    messages = row.get("messages") or [*row.get("prompt", []), *row["chosen"]]
    tools = row.get("tools")
    try:
        converted = reference.convert_messages(messages, tools)
    except AssertionError:
        return
    missing = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            text = reference.render(converted[: index + 1], tools)
            expected = get_expected_texts(message)
            expected += [tool["function"]["description"] for tool in tools or []]
            missing += [substring for substring in expected if substring not in text]
    assert missing, error


def encode_files(directory, rows, tokenizer, template, **changes):
    """Yields each row's decoded documents, or its error: from JSON lines, then from Parquet."""
    files = [write_rows(directory / f"rows.{suffix}", rows) for suffix in ("jsonl", "parquet")]
    workload = create_workload(files[0], tokenizer, template, data__seq_len=8192, **changes)
    decode = get_decoder(workload)
    for file in files:
        for row in workload.read_rows(file):
            try:
                examples, truncated_count = workload.create_examples([row])
            except InputError as error:
                yield error
                continue
            assert not truncated_count
            yield [
                (document, decode_turns(decode, inputs, targets))
                for example in examples
                for document, inputs, targets in split_documents(example)
            ]


def assert_counts(counts, expected):
    """Another release of TRL has other templates, so there only the fraction correct is compared."""
    import trl

    if trl.__version__ == TRL_VERSION:
        assert counts == expected
    assert counts["correct"] / counts.total() > 0.9 * expected["correct"] / sum(expected.values())


def check_conversation(reference, row, documents):
    """Asserts that `documents` hold the row's turns, and returns the outcome to count."""
    turns = [turn for _, document_turns in documents for turn in document_turns]
    assert_turns(reference, row["messages"], row.get("tools"), turns)
    return "correct"


def tokenize_with_trl(reference, row):
    """Returns the prompt's messages, and the ids of both sides as TRL's DPOTrainer makes them."""
    from trl.data_utils import _tokenize, maybe_extract_prompt

    pair = row | maybe_extract_prompt({key: row[key] for key in row.keys() - {"tools"}})
    options = {"tools": row.get("tools"), "chat_template": reference.source}
    sequences = []
    for side in "chosen", "rejected":
        messages = reference.convert_messages(pair["prompt"] + pair[side], row.get("tools"))
        sequences.append(_tokenize(reference.tokenizer, messages, **options)["input_ids"])
    return pair, sequences


def check_pair(reference, row, documents):
    """Asserts that `documents` hold both sides' turns, and returns the outcome to count.

    TRL trains on the rendering of an entire side, which may lack what generation would see.
    """
    pair, sequences = tokenize_with_trl(reference, row)
    outcome = "correct"
    for side_index, side in enumerate(["chosen", "rejected"]):
        turns = [turn for index, turns in documents if index % 2 == side_index for turn in turns]
        messages = pair["prompt"] + pair[side]
        assert_turns(reference, messages, row.get("tools"), turns, len(pair["prompt"]))
        if not check_trl_sequence(reference, turns[-1], sequences[side_index]):
            outcome = "correct, where TRL's sequence doesn't start with the generation prompt"
    return outcome


def check_trl_sequence(reference, turn, sequence):
    """Asserts that the last turn's target is TRL's, if TRL's sequence starts with its prompt."""
    if sequence[: len(turn.context_ids)] != turn.context_ids:
        return False
    expected = reference.tokenizer.decode(sequence[len(turn.context_ids) :])
    # TRL also scores what follows the end token, and lacks GLM's, which starts the next message.
    shorter, longer = sorted([turn.target, expected], key=len)
    assert longer.startswith(shorter)
    assert re.fullmatch(TURN_SUFFIX, longer.removeprefix(shorter))
    return True


def test_every_template_matches_transformers_and_trl(tmp_path, subtests):
    """Conversations and pairs share one pass, since compiling the templates takes most of it."""
    import transformers

    sources = {file: file.read_text() for file in sorted(get_template_directory().glob("*.jinja"))}
    directory = save_tokenizer(tmp_path / "tokenizer", sources.values())
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(directory)
    chat_counts = collections.Counter()
    pair_counts = collections.Counter()
    cases = [
        (create_conversations(), {}, check_conversation, chat_counts),
        (create_pairs(), DPO_SETTINGS, check_pair, pair_counts),
    ]
    for template, source in sources.items():
        reference = TransformersReference(tokenizer, source)
        with subtests.test(template.stem):
            for rows, settings, check, counts in cases:
                results = list(encode_files(tmp_path, rows, directory, template, **settings))
                from_json, from_parquet = results[: len(rows)], results[len(rows) :]
                for row, result, parquet_result in zip(rows, from_json, from_parquet, strict=True):
                    if isinstance(result, InputError):
                        assert get_rejection_cause(parquet_result) == get_rejection_cause(result)
                        assert_rejection_is_justified(reference, row, result)
                        counts[get_rejection_cause(result)] += 2
                    else:
                        assert parquet_result == result
                        counts[check(reference, row, result)] += 2
    print(json.dumps({"conversations": chat_counts, "pairs": pair_counts}, indent=1))
    assert_counts(chat_counts, EXPECTED_CHAT_COUNTS)
    assert_counts(pair_counts, EXPECTED_PAIR_COUNTS)
