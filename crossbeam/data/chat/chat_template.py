"""Loads a run's chat templates, and converts conversations to prompts and training examples.

The assets are the small files that are stored with a run, by file name. A resume reloads them.
"""

import contextlib
import dataclasses
import datetime
import logging
import re
from collections.abc import Iterable, Iterator

from crossbeam.data.chat import conversation_encoding, conversation_rendering
from crossbeam.data.chat.conversation_encoding import ChatExample
from crossbeam.data.chat.conversation_rendering import ChatText
from crossbeam.data.chat.conversations import Conversation
from crossbeam.data.chat.template_renderer import TemplateRenderer
from crossbeam.data.chat.template_sandbox import SandboxedTemplate, TemplateError
from crossbeam.data.text.tokenization import (
    NAMED_TEMPLATE_DIRECTORY,
    NAMED_TEMPLATES_ASSET,
    TEMPLATE_ASSET,
    Tokenizer,
    TokenizerSettings,
)
from crossbeam.errors import InputError, suggest_name
from crossbeam.storage import paths
from crossbeam.storage.assets import Assets

log = logging.getLogger(__name__)

# The asset that holds the value of `data.chat_template`.
TEMPLATE_PATH_ASSET = "tokenizer_chat_name.txt"
DATE_ASSET = "chat_date.json"
# The names that transformers gives to the default template and to the one for rows with tools.
DEFAULT_NAME = "default"
TOOL_USE_NAME = "tool_use"
# For a tokenizer with no template. `starts_with_bos` is replaced by a constant before use.
FALLBACK_TEMPLATE = (
    "{{ bos_token if starts_with_bos }}"
    "{{ 'Tools:\\n' ~ tools | tojson ~ '\\n\\n' if tools }}"
    "{{ 'Documents:\\n' ~ documents | tojson ~ '\\n\\n' if documents }}"
    "{% for message in messages %}{{ message.role | capitalize }}:{{ '\\n' }}"
    "{{ '(' ~ message.name ~ ') ' if message.name }}"
    "{{ '<think>\\n' ~ message.thinking ~ '\\n</think>\\n\\n' if message.thinking }}"
    "{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


class ChatTemplate:
    """A run's default chat template, together with any named ones.

    A `location` argument is the conversation's file and line, for error messages.
    """

    def __init__(self, file: str, tokenizer: Tokenizer, assets: Assets) -> None:
        """Loads the templates, and stores a copy in `assets`.

        Args:
            file: The value of `data.chat_template`. If it is empty, the tokenizer's templates are
                used, or else `FALLBACK_TEMPLATE`.
            tokenizer: The run's tokenizer.
            assets: The run's assets.
        """
        self.tokenizer = tokenizer
        if file and assets.get(TEMPLATE_PATH_ASSET) != file.encode():
            _store_template_file(file, assets)
        sources = get_template_sources(assets, tokenizer.settings)
        if DEFAULT_NAME not in sources:
            log.info("The tokenizer has no chat template, so turns start with User: or Assistant:.")
            starts_with_bos = str(bool(tokenizer.prefix_ids))
            sources[DEFAULT_NAME] = FALLBACK_TEMPLATE.replace("starts_with_bos", starts_with_bos)
        assets.setdefault(TEMPLATE_ASSET, sources[DEFAULT_NAME].encode())
        date = datetime.date.today().isoformat()
        if any("strftime_now" in source for source in sources.values()):
            # The run stores its first date, or its examples would change at midnight.
            date = assets.get_or_create(DATE_ASSET, datetime.date.today().isoformat)
        token_variables = _get_token_variables(tokenizer)
        self._renderers = {
            name: TemplateRenderer(
                SandboxedTemplate(source, date),
                token_variables,
                tokenizer.special_tokens,
                needs_tools=name == TOOL_USE_NAME,
            )
            for name, source in sources.items()
        }

    @property
    def end_ids(self) -> list[int]:
        """The ids of the tokens that end an assistant turn, with or without tools."""
        tokens = list(self._renderers[DEFAULT_NAME].end_tokens)
        if TOOL_USE_NAME in self._renderers:
            # A failure here recurs for the first row with tools, so only such data is rejected.
            with contextlib.suppress(TemplateError):
                tokens += self._renderers[TOOL_USE_NAME].end_tokens
        return [self.tokenizer.special_tokens[token] for token in dict.fromkeys(tokens)]

    def is_rendered(self, prompt: str) -> bool:
        """Returns whether `prompt` is already the template's output, and not a user's message."""
        header = self._renderers[DEFAULT_NAME].generation_header.partition("<think>")[0].strip()
        return bool(header) and header in prompt

    def render_prompt(self, conversation: Conversation, location: str) -> str:
        """Returns the generation prompt: the text after which the assistant's next turn starts.

        Raises:
            InputError: The template rejects the conversation, or omits one of its fields.
        """
        renderer, conversation = self._select_renderer(conversation, location)
        return conversation_rendering.render_prompt(renderer, conversation, location)

    def encode_conversations(
        self, conversations: Iterable[tuple[str, Conversation]]
    ) -> list[list[ChatExample]]:
        """Returns the examples for each pair of a location and a conversation.

        Each trained assistant turn is a target in one example, in which it follows exactly the
        tokens of its generation prompt.

        Raises:
            InputError: The template rejects a conversation, or omits one of its fields.
        """
        texts = (
            self._render_texts(conversation, location) for location, conversation in conversations
        )
        return conversation_encoding.encode_conversations(self.tokenizer, texts)

    def _render_texts(self, conversation: Conversation, location: str) -> Iterator[ChatText]:
        renderer, conversation = self._select_renderer(conversation, location)
        return conversation_rendering.render_texts(renderer, conversation, location)

    def _select_renderer(
        self, conversation: Conversation, location: str
    ) -> tuple[TemplateRenderer, Conversation]:
        """Returns the renderer, and `conversation` without the keyword that may have named it."""
        kwargs = dict(conversation.template_kwargs)
        default_name = DEFAULT_NAME
        if conversation.tools and TOOL_USE_NAME in self._renderers:
            default_name = TOOL_USE_NAME
        name = str(kwargs.pop("chat_template", None) or default_name)
        if name not in self._renderers:
            raise InputError(
                f"{location} has chat_template_kwargs chat_template={name!r:.40}; "
                f"{suggest_name(name, self._renderers)}"
            )
        return self._renderers[name], dataclasses.replace(conversation, template_kwargs=kwargs)


def get_template_sources(assets: Assets, settings: TokenizerSettings) -> dict[str, str]:
    """Returns the Jinja source of each template, by name.

    As in transformers, templates in separate files replace those in `settings`, the content of
    tokenizer_config.json. `data.chat_template` replaces all of them.
    """
    configured = settings.get("chat_template") or []
    if isinstance(configured, str):
        sources = {DEFAULT_NAME: configured}
    elif isinstance(configured, dict):
        sources = dict(configured)
    else:
        sources = {entry["name"]: entry["template"] for entry in configured}
    if TEMPLATE_ASSET in assets:
        try:
            stored_source = assets[TEMPLATE_ASSET].decode("utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"the chat template can't be read: {error}") from None
        is_overridden = sources.get(DEFAULT_NAME, stored_source) != stored_source
        if TEMPLATE_PATH_ASSET in assets or is_overridden:
            sources = {}
        sources[DEFAULT_NAME] = stored_source
    return sources | (assets.read_json(NAMED_TEMPLATES_ASSET) or {})


def get_exported_files(assets: Assets, settings: TokenizerSettings) -> dict[str, str]:
    """Returns the content of each template's file, by its path in a transformers directory."""
    files = {}
    for name, source in get_template_sources(assets, settings).items():
        if name == DEFAULT_NAME:
            files["chat_template.jinja"] = source
        elif re.fullmatch(r"[\w.-]+", name):
            files[f"{NAMED_TEMPLATE_DIRECTORY}/{name}.jinja"] = source
        else:
            raise InputError(f"the chat template name {name!r} is not a valid file name; rename it")
    return files


def _store_template_file(file: str, assets: Assets) -> None:
    """Makes the template in `file` the only one in `assets`."""
    with paths.open_bytes(paths.resolve(file)) as stream:
        assets[TEMPLATE_ASSET] = stream.read()
    assets[TEMPLATE_PATH_ASSET] = file.encode()
    assets.pop(NAMED_TEMPLATES_ASSET, None)


def _get_token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the template variables that spell special tokens, such as `eos_token`."""
    variables = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in tokenizer.settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    for name, ids in ("eos_token", [tokenizer.eos_id]), ("bos_token", tokenizer.prefix_ids):
        spellings = [text for text, token_id in tokenizer.special_tokens.items() if token_id in ids]
        variables.setdefault(name, "".join(spellings))
    return variables
