"""Converts text to tokens and back, as UTF-8 bytes or with a Hugging Face tokenizer.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import functools
import json
import os
import re
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tokenizers

from crossbeam.data.text.special_tokens import (
    FIRST_TEXT,
    SECOND_TEXT,
    InputTemplate,
    SpecialTokenTemplate,
)
from crossbeam.errors import InputError
from crossbeam.storage import hub, paths
from crossbeam.storage.content_hash import compute_sha256

# The assets in which a run stores its copy of the tokenizer.
NAME_ASSET = "tokenizer_name.txt"
DEFINITION_ASSET = "tokenizer.json"
SETTINGS_ASSET = "tokenizer_config.json"
TEMPLATE_ASSET = "tokenizer_chat_template.jinja"
NAMED_TEMPLATES_ASSET = "tokenizer_chat_templates.json"
# The subdirectory in which transformers stores chat templates other than the default one.
NAMED_TEMPLATE_DIRECTORY = "additional_chat_templates"

# The spellings that are tried if tokenizer_config.json does not name a special token.
DEFAULT_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
    "unk_token": ("[UNK]", "<unk>"),
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
}

# The content of tokenizer_config.json, which is arbitrary JSON.
type TokenizerSettings = dict[str, Any]


class TokensWithOffsets(NamedTuple):
    """The tokens of a text, with the span of characters that each one covers."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def compute_overlap_mask(self, start: int, end: float = np.inf) -> np.ndarray:
        """Returns which tokens overlap the characters from `start` up to `end`.

        A token with an empty span counts as covering one character.
        """
        return (np.maximum(self.ends, self.starts + 1) > start) & (self.starts < end)


class Tokenizer(Protocol):
    """The interface of `ByteTokenizer` and `HuggingFaceTokenizer`.

    Attributes:
        identity: A string that differs between tokenizers that give different tokens.
        vocab_size: The largest token id, plus one.
        eos_id: The token between two documents.
        bos_id: The BOS token, whether or not texts start with it.
        prefix_ids: The tokens with which a document or a prompt starts.
        settings: The content of tokenizer_config.json.
    """

    identity: str
    vocab_size: int
    eos_id: int | None
    bos_id: int | None
    prefix_ids: list[int]
    settings: TokenizerSettings

    @property
    def special_tokens(self) -> dict[str, int]:
        """The id of each token that represents no ordinary text, by its spelling."""

    @property
    def special_token_template(self) -> SpecialTokenTemplate:
        """The special tokens that an encoder model expects around its texts."""

    @property
    def byte_lengths(self) -> np.ndarray:
        """The length of each token's text in UTF-8 bytes, which is 0 for a special token."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the token ids of each text. No special tokens are added."""

    def encode_with_offsets(self, texts: Sequence[str]) -> list[TokensWithOffsets]:
        """Returns the token ids of each text, with their character offsets."""

    def compute_extension_mask(self, token_id: int) -> np.ndarray:
        """Returns which tokens of the vocabulary start with the text of `token_id`."""

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of `tokens`, without special tokens unless `keep_special` is set."""


class ByteTokenizer:
    """A `Tokenizer` whose tokens are UTF-8 bytes. Text holds no NUL, so that byte is the EOS."""

    identity = "bytes"
    vocab_size = 256
    eos_id: int | None = 0
    bos_id: int | None = None
    prefix_ids: list[int] = []  # noqa: RUF012
    settings: TokenizerSettings = {}  # noqa: RUF012
    special_tokens = {"\0": 0}  # noqa: RUF012
    byte_lengths = np.minimum(np.arange(256), 1).astype(np.float32)
    # The bytes 253 to 255 do not occur in UTF-8, so they are [MASK], [SEP] and [CLS].
    special_token_template = SpecialTokenTemplate(
        single=[(255, 0), (FIRST_TEXT, 0), (254, 0)],
        pair=[(255, 0), (FIRST_TEXT, 0), (254, 0), (SECOND_TEXT, 1), (254, 1)],
        mask_id=253,
    )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the UTF-8 bytes of each text."""
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[TokensWithOffsets]:
        """Returns the bytes of each text. All bytes of a character have that character's span."""
        results = []
        for ids in self.encode(texts):
            is_first_byte = ids >> 6 != 0b10  # A character's later bytes are 10xxxxxx.
            starts = np.cumsum(is_first_byte) - 1
            results.append(TokensWithOffsets(ids, starts, starts + 1))
        return results

    def compute_extension_mask(self, token_id: int) -> np.ndarray:
        """Returns a mask of `token_id` alone, since no byte starts with another."""
        return np.arange(self.vocab_size) == token_id

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of `tokens`, with U+FFFD for invalid bytes. NUL is always retained."""
        return bytes(tokens).decode(errors="replace")


class HuggingFaceTokenizer:
    """A `Tokenizer` that wraps one of the `tokenizers` library, which is `self.tokenizer`."""

    def __init__(self, definition: bytes, settings: bytes, encoder: bool = False) -> None:
        """Parses the tokenizer's files.

        Args:
            definition: The content of tokenizer.json.
            settings: The content of tokenizer_config.json.
            encoder: Whether the model is an encoder, such as BERT.
        """
        self._is_encoder = encoder
        self.settings: TokenizerSettings = json.loads(settings)
        self.tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        # A tokenizer can be saved with either enabled, and would then drop or add tokens.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        self.eos_id = self._find_special_id("eos_token")
        self.bos_id = self._find_special_id("bos_token")
        sample = self.tokenizer.encode("a")
        prefix_length = [*sample.special_tokens_mask, 0].index(0)
        self.prefix_ids = sample.ids[:prefix_length]
        self.identity = f"{compute_sha256(definition)} {self.eos_id} {encoder}"

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each added token that is marked as special, by its spelling."""
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added_tokens.items() if token.special}

    @functools.cached_property
    def special_token_template(self) -> SpecialTokenTemplate:
        """The special tokens that the tokenizer adds around sample texts of one token.

        Raises:
            InputError: The tokenizer is not an encoder's.
        """
        mask_id = self._find_special_id("mask_token")
        if mask_id is None or len(self.encode(["a"])[0]) != 1 or len(self._probe_template(1)) == 1:
            raise InputError(
                "data.tokenizer must be an encoder's, with tokens such as [CLS], [SEP] and [MASK]"
            )
        return SpecialTokenTemplate(self._probe_template(1), self._probe_template(2), mask_id)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """The length of each token's text in UTF-8 bytes, which is 0 for a special token."""
        lengths = np.zeros(self.vocab_size, np.float32)
        decoder_description = repr(self.tokenizer.decoder)
        for spelling, token_id in self.tokenizer.get_vocab(with_added_tokens=False).items():
            lengths[token_id] = _count_token_bytes(spelling, decoder_description)
        for token_id, token in self.tokenizer.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if token.special else len(token.content.encode())
        return lengths

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns the token ids of each text, using all CPU cores."""
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        results = []
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            if self._padding_id is not None and self._padding_id in ids:
                # An encoder would ignore its padding token, so the spelling is plain text.
                ids = self._tokenizer_without_padding.encode(text, add_special_tokens=False).ids
            results.append(np.array(ids, np.uint32))
        return results

    def encode_with_offsets(self, texts: Sequence[str]) -> list[TokensWithOffsets]:
        """Returns the token ids of each text, with their character offsets."""
        results = []
        for encoding in self.tokenizer.encode_batch(texts, add_special_tokens=False):
            starts, ends = np.reshape(encoding.offsets, (-1, 2)).T
            results.append(TokensWithOffsets(np.array(encoding.ids, np.uint32), starts, ends))
        return results

    def compute_extension_mask(self, token_id: int) -> np.ndarray:
        """Returns which tokens of the vocabulary start with the spelling of `token_id`."""
        prefix = str(self.tokenizer.id_to_token(token_id))
        vocab = self.tokenizer.get_vocab()
        extension_ids = [index for spelling, index in vocab.items() if spelling.startswith(prefix)]
        mask = np.zeros(self.vocab_size, bool)
        mask[extension_ids] = True
        return mask

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        """Returns the text of `tokens`, without special tokens unless `keep_special` is set."""
        return self.tokenizer.decode(tokens, skip_special_tokens=not keep_special)

    def export_files(self) -> dict[str, str]:
        """Returns the content of each file from which transformers loads the tokenizer."""
        settings = dict(self.settings)
        for name in DEFAULT_SPELLINGS:
            token_id = self._find_special_id(name)
            if token_id is not None:
                settings[name] = self.tokenizer.id_to_token(token_id)
        # The generic class uses tokenizer.json unchanged, and not the model type's default one.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        segment_inputs = ["token_type_ids"] if self._is_encoder else []
        settings["model_input_names"] = ["input_ids", *segment_inputs, "attention_mask"]
        return {
            "tokenizer.json": self.tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=1),
        }

    @functools.cached_property
    def _padding_id(self) -> int | None:
        """An encoder's padding token. It is None for a decoder."""
        return self._find_special_id("pad_token") if self._is_encoder else None

    @functools.cached_property
    def _tokenizer_without_padding(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that encodes the padding token's spelling as ordinary text."""
        definition = json.loads(self.tokenizer.to_str())
        definition["added_tokens"] = [
            token for token in definition["added_tokens"] if token["id"] != self._padding_id
        ]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def _find_special_id(self, name: str) -> int | None:
        """Returns the id of the special token `name`, such as `eos_token`, if there is one."""
        configured = self.settings.get(name)
        if isinstance(configured, dict):
            configured = configured["content"]
        for spelling in filter(None, (configured, *DEFAULT_SPELLINGS.get(name, ()))):
            token_id = self.tokenizer.token_to_id(spelling)
            if token_id is not None:
                return token_id
        return None

    def _probe_template(self, text_count: int) -> InputTemplate:
        """Encodes `text_count` texts of one token, and replaces each with its placeholder."""
        encoding = self.tokenizer.encode("a", "a" if text_count == 2 else None)
        placeholders = iter([FIRST_TEXT, SECOND_TEXT])
        elements = zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask, strict=True)
        return [
            (token_id if is_special else next(placeholders), segment_id)
            for token_id, segment_id, is_special in elements
        ]


def _count_token_bytes(spelling: str, decoder_description: str) -> int:
    """Returns the UTF-8 length of the text that a vocabulary entry decodes to."""
    if "ByteLevel" in decoder_description:  # Each character represents one byte.
        return len(spelling)
    if "WordPiece" in decoder_description:  # A space precedes every piece without "##".
        return len(spelling.encode()) + (-2 if spelling.startswith("##") else 1)
    if re.fullmatch("<0x..>", spelling):  # SentencePiece's byte fallback.
        return 1
    return len(spelling.replace("\u2581", " ").encode())


def load_tokenizer(
    name: str, assets: MutableMapping[str, bytes], encoder: bool = False
) -> Tokenizer:
    """Returns the tokenizer `name`.

    Args:
        name: `bytes`, a model on the hub, a directory, or the path of a tokenizer.json.
        assets: The run's assets. A copy of `name` in them is used, or else one is added.
        encoder: Whether the model is an encoder, such as BERT.

    Raises:
        InputError: `name` has no valid tokenizer.json.
    """
    if name == "bytes":
        return ByteTokenizer()
    if assets.get(NAME_ASSET) != name.encode():
        _fetch_tokenizer(name, assets)
    try:
        return HuggingFaceTokenizer(assets[DEFINITION_ASSET], assets[SETTINGS_ASSET], encoder)
    except ValueError as error:
        raise InputError(
            f"data.tokenizer: {name} is not a Hugging Face tokenizer: {error}"
        ) from None


def _fetch_tokenizer(name: str, assets: MutableMapping[str, bytes]) -> None:
    """Copies the files of the tokenizer `name` to `assets`."""
    model = name
    file_name = "tokenizer.json"
    if name.endswith(".json"):
        model, _, file_name = os.fspath(paths.resolve(name)).rpartition("/")
    model = hub.pin_model(model, assets)
    definition_path = hub.fetch_file(model, file_name)
    settings_path = hub.fetch_file(model, "tokenizer_config.json")
    if definition_path is None:
        raise InputError(f"data.tokenizer: {model} has no {file_name}")
    assets[DEFINITION_ASSET] = definition_path.read_bytes()
    assets[SETTINGS_ASSET] = settings_path.read_bytes() if settings_path else b"{}"
    _fetch_chat_templates(model, assets)
    assets[NAME_ASSET] = name.encode()


def _fetch_chat_templates(model: str, assets: MutableMapping[str, bytes]) -> None:
    """Copies the chat templates that `model` has in separate files to `assets`."""
    if default_path := hub.fetch_file(model, "chat_template.jinja"):
        assets[TEMPLATE_ASSET] = default_path.read_bytes()
    named_templates = {}
    for file_name in hub.list_files(model, NAMED_TEMPLATE_DIRECTORY):
        if not file_name.endswith(".jinja"):
            continue
        path = hub.fetch_file(model, f"{NAMED_TEMPLATE_DIRECTORY}/{file_name}")
        if path is not None:
            source = path.read_bytes().decode("utf-8-sig")
            named_templates[file_name.removesuffix(".jinja")] = source
    if named_templates:
        assets[NAMED_TEMPLATES_ASSET] = json.dumps(named_templates).encode()
