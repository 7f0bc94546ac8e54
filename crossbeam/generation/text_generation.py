"""Generates text responses to text prompts, with stop strings and streaming."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import numpy as np

from crossbeam.data.sampler import derive_seed
from crossbeam.data.text.lm_examples import prepend_bos
from crossbeam.data.text.stop_strings import find_first_stop
from crossbeam.data.text.tokenization import Tokenizer
from crossbeam.errors import InputError
from crossbeam.generation import response_notes
from crossbeam.generation.decode_loop import Generator, Prompt, SamplingOptions

log = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 200
DEFAULT_TEMPERATURE = 0.8
# A token's text can depend on the tokens before it, so this many of the prompt's are decoded too.
DETOKENIZER_CONTEXT_LENGTH = 16


class GenerationDefaults(Protocol):
    """A pretrained model's generation config, as `interop.hf.generation_config` parses it."""

    @property
    def is_greedy(self) -> bool: ...
    @property
    def temperature(self) -> float | None: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def repetition_penalty(self) -> float: ...
    @property
    def stop_strings(self) -> Sequence[str]: ...

    def get_max_tokens(self, prompt_length: int, /) -> int | None:
        """Returns the published limit on new tokens, if there is one."""

    def validate_implemented(self, is_sampling: bool, remedy: str, /) -> None:
        """Raises InputError if the config has a field that crossbeam would ignore."""

    def create_bans(
        self, prompt_ids: Sequence[int], end_token_ids: Sequence[int], /
    ) -> Callable[[list[int]], Sequence[int]] | None:
        """Returns a function from the new tokens to those that must not follow, if any can't."""


@dataclasses.dataclass
class GenerationOptions:
    """The keyword arguments of a language model's `predict`.

    An option that is None takes its value from the pretrained model's generation config, if that
    has one, and otherwise the default.

    Attributes:
        max_tokens: The maximum number of new tokens.
        temperature: The sampling temperature. 0 selects greedy decoding.
        top_k: Sample only from this many of the most probable tokens.
        top_p: Sample only from the smallest set of tokens with this total probability.
        stop: One or more strings before which a response ends.
        samples: The number of responses to each prompt.
        seed: The seed for sampling.
        chat: Whether to apply the chat template. By default, the run and the prompts decide.
        stream: Receives each piece of text as it is generated, if there is only one response.
        generation_config: Whether to use the pretrained model's generation config.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop: str | Sequence[str] = ()
    samples: int = 1
    seed: int | None = None
    chat: bool | None = None
    stream: Callable[[str], object] | None = None
    generation_config: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        for name in "max_tokens", "temperature", "top_k", "seed":
            value = getattr(self, name)
            if value is not None and not value >= 0:  # This also rejects NaN.
                raise InputError(f"{name} can't be negative, but is {value}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if self.samples < 1:
            raise InputError(f"samples must be at least 1, not {self.samples}")
        if not all(self.stop):
            raise InputError(f"a stop string can't be empty, but stop={self.stop!r}")

    def get_temperature(self, defaults: GenerationDefaults) -> float:
        """Returns the temperature. Any sampling option overrides a greedy generation config."""
        if self.temperature is not None:
            return self.temperature
        has_sampling_option = self.samples > 1 or any(
            option is not None for option in (self.top_k, self.top_p, self.seed)
        )
        if defaults.is_greedy and not has_sampling_option:
            return 0.0
        return DEFAULT_TEMPERATURE if defaults.temperature is None else defaults.temperature

    def get_max_tokens(self, defaults: GenerationDefaults, prompt_length: int) -> int:
        """Returns the limit on new tokens. A generation config can only lower the default."""
        if self.max_tokens is not None:
            return self.max_tokens
        # Published limits are often the whole context, which a base model would always fill.
        published_limit = defaults.get_max_tokens(prompt_length) or DEFAULT_MAX_TOKENS
        return min(published_limit, DEFAULT_MAX_TOKENS)


class ResponseDetokenizer:
    """Decodes one response's tokens in the context of its prompt, and streams the text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        original_prompt_ids: Sequence[int] = (),
        end_token_ids: Collection[int] = (),
        options: GenerationOptions | None = None,
    ) -> None:
        """Prepares to decode the tokens that follow `prompt_ids`.

        Args:
            tokenizer: The model's tokenizer.
            prompt_ids: The tokens that the model continues.
            original_prompt_ids: The complete prompt, if `prompt_ids` lacks its last token. The
                text of that token is then not a part of the response.
            end_token_ids: Tokens that end a response, and are not a part of its text.
            options: The source of `stop` and `stream`.
        """
        start = max(0, len(prompt_ids) - DETOKENIZER_CONTEXT_LENGTH)
        # A decoder drops the space before a text's first word, which may follow special tokens.
        special_ids = tokenizer.special_tokens.values()
        while start < len(prompt_ids) and prompt_ids[start] in special_ids:
            start += 1
        prompt_tail = list(original_prompt_ids or prompt_ids)[start:]
        self._tokenizer = tokenizer
        self._context_ids = prompt_ids[start:]
        self._context_text_length = len(tokenizer.decode(prompt_tail, keep_special=True))
        self._end_token_ids = end_token_ids
        self._options = options or GenerationOptions()
        self._streamed_length = 0

    def decode_response(self, new_ids: Sequence[int]) -> tuple[str, bool]:
        """Returns the text before any stop string or end token, and whether it has a stop string.

        Other special tokens, such as the tags of a tool call, are a part of the text.
        """
        text = self._decode_tokens(new_ids)
        stop_index = find_first_stop(text, self._options.stop)
        # An end token is decoded above only so that it can be a part of a stop string.
        if new_ids and new_ids[-1] in self._end_token_ids:
            text = self._decode_tokens(new_ids[:-1])
        return text[:stop_index], stop_index is not None

    def process_tokens(self, new_ids: Sequence[int]) -> bool:
        """Streams the text that can no longer change, and returns whether it has a stop string."""
        text, has_stop_string = self.decode_response(new_ids)
        # The last characters may still become a stop string, or be an incomplete UTF-8 sequence.
        max_stop_length = max(map(len, self._options.stop), default=0)
        stable_length = max(0, len(text) - max_stop_length)
        self.stream_text(text[:stable_length].rstrip("\ufffd"))
        return has_stop_string

    def stream_text(self, text: str) -> None:
        """Passes the part of `text` that has not been streamed yet to the `stream` callback."""
        if self._options.stream and len(text) > self._streamed_length:
            self._options.stream(text[self._streamed_length :])
            self._streamed_length = len(text)

    def _decode_tokens(self, new_ids: Sequence[int]) -> str:
        text = self._tokenizer.decode([*self._context_ids, *new_ids], keep_special=True)
        return text[self._context_text_length :]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextGenerator:
    """Generates text with one model and its tokenizer.

    Attributes:
        generator: The model's token generator.
        tokenizer: The model's tokenizer.
        defaults: The pretrained model's generation config, or an empty one.
        end_token_ids: The tokens at which a response ends.
        healed_token_ids: Tokens that, at the end of a training prompt, merged with the response's
            first token. Token healing removes one from a prompt's end, and constrains the first
            new token to extend its text.
    """

    generator: Generator
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    end_token_ids: Sequence[int]
    healed_token_ids: Collection[int] = ()

    def generate_responses(self, prompts: Sequence[str], options: GenerationOptions) -> list[str]:
        """Returns one response to each prompt, with a `note` if the context was too short for it.

        A response depends on the seed, on its prompt, and on how often that prompt occurs earlier
        in `prompts`, but not on the other prompts.
        """
        options = dataclasses.replace(options, stop=[*options.stop, *self.defaults.stop_strings])
        sampling = self._create_sampling_options(options)
        occurrence_counts = collections.Counter[str]()
        requests = []
        detokenizers = []
        for prompt, token_ids in zip(prompts, self.tokenizer.encode(prompts), strict=True):
            occurrence_counts[prompt] += 1
            seed = derive_seed(options.seed or 0, prompt, occurrence_counts[prompt]) % 2**31
            request, detokenizer = self._create_request(token_ids, seed, options)
            requests.append(request)
            detokenizers.append(detokenizer)

        responses = []
        outputs = self.generator(requests, sampling)
        for request, detokenizer, new_ids in zip(requests, detokenizers, outputs, strict=True):
            response, _ = detokenizer.decode_response(new_ids)
            detokenizer.stream_text(response)
            note = response_notes.describe_overflow(
                len(request.tokens), len(new_ids), self.generator.context
            )
            responses.append(response_notes.add_note(response, note))
        if summary := response_notes.summarize_notes(responses):
            log.warning("%s", summary)
        return responses

    def _create_sampling_options(self, options: GenerationOptions) -> SamplingOptions:
        temperature = options.get_temperature(self.defaults)
        remedy = "to ignore that config, give --nogeneration_config or generation_config=False"
        self.defaults.validate_implemented(temperature > 0, remedy)
        return SamplingOptions(
            self.tokenizer.vocab_size,
            temperature,
            top_k=self.defaults.top_k if options.top_k is None else options.top_k,
            end_tokens=self.end_token_ids,
            top_p=self.defaults.top_p if options.top_p is None else options.top_p,
            keep_end_token=True,
            min_p=self.defaults.min_p,
            repetition_penalty=self.defaults.repetition_penalty,
        )

    def _create_request(
        self, token_ids: np.ndarray, seed: int, options: GenerationOptions
    ) -> tuple[Prompt, ResponseDetokenizer]:
        """Returns the generator's input for one tokenized prompt, and the decoder of its output."""
        # A chat template renders its own BOS token, if the model needs one.
        original_ids = (
            token_ids.tolist() if options.chat else prepend_bos(self.tokenizer, token_ids)
        )
        max_tokens = options.get_max_tokens(self.defaults, len(original_ids))
        prompt_ids = original_ids
        allowed_first_tokens = None
        if max_tokens and len(token_ids) and int(token_ids[-1]) in self.healed_token_ids:
            prompt_ids = prepend_bos(self.tokenizer, token_ids[:-1])
            allowed_first_tokens = self.tokenizer.compute_extension_mask(int(token_ids[-1]))
        detokenizer = ResponseDetokenizer(
            self.tokenizer, prompt_ids, original_ids, self.end_token_ids, options
        )
        request = Prompt(
            prompt_ids,
            max_tokens,
            seed,
            allowed_first_tokens,
            is_done=detokenizer.process_tokens if options.stop or options.stream else None,
            get_banned_tokens=self.defaults.create_bans(prompt_ids, self.end_token_ids),
        )
        return request, detokenizer
