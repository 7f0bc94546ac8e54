"""A back end for lm-evaluation-harness that follows the conventions of its Hugging Face one."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from crossbeam.data.text.stop_strings import find_first_stop
from crossbeam.data.text.tokenization import Tokenizer
from crossbeam.errors import InputError
from crossbeam.generation.decode_loop import Prompt, SamplingOptions
from crossbeam.interop.hf.generation_config import GenerationConfig

# The tokens of a context, and of its continuation.
type TokenPair = tuple[Sequence[int], Sequence[int]]
# The log-likelihood of a continuation, and whether greedy decoding would produce it.
type Likelihood = tuple[float, bool]
# The harness's request for a likelihood: the texts, the context's tokens and the continuation's.
type TokenizedRequest = tuple[tuple[str, str], list[int], list[int]]


class HarnessBackend(TemplateLM):
    """Answers the harness's requests. The names of the overridden methods are the harness's.

    Attributes:
        max_length: The model's context length.
        score_pairs: The function that computes likelihoods.
        truncated_count: The number of requests whose prompt was truncated to fit the context.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        end_tokens: Sequence[int],
        max_length: int,
        score_pairs: Callable[[Sequence[TokenPair]], list[Likelihood]],
        generate_tokens: Callable[[Sequence[Prompt], SamplingOptions], list[list[int]]],
        generation_config: GenerationConfig,
    ) -> None:
        """Adapts a model's scoring and generation functions.

        Args:
            tokenizer: The model's tokenizer.
            end_tokens: The tokens that end a generated text.
            max_length: The model's context length.
            score_pairs: Returns the likelihood of each continuation.
            generate_tokens: Returns the new tokens after each prompt.
            generation_config: The pretrained model's defaults, for options that a task omits.
        """
        super().__init__()
        self.max_length = max_length
        self.score_pairs = score_pairs
        self.truncated_count = 0
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._generate_tokens = generate_tokens
        self._generation_config = generation_config

    @property
    def eot_token_id(self) -> int:
        """The end-of-text token, or 0 if the tokenizer has none."""
        return self._tokenizer.eos_id or 0

    @property
    def prefix_token_id(self) -> int:
        """The token that replaces an empty context."""
        bos_id = self._tokenizer.bos_id
        return self.eot_token_id if bos_id is None else bos_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        """Tokenizes `string`, with the tokenizer's prefix unless `add_special_tokens` is False."""
        token_ids = self._tokenizer.encode([string])[0].tolist()
        prefix_ids = self._tokenizer.prefix_ids
        if add_special_tokens is False or token_ids[: len(prefix_ids)] == prefix_ids:
            return token_ids
        return prefix_ids + token_ids

    def _loglikelihood_tokens(
        self, requests: Sequence[TokenizedRequest], **_: object
    ) -> list[Likelihood]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        for context, continuation in pairs:
            # The last token is only a target, so it takes no position in the context.
            if len(context) + len(continuation) > self.max_length + 1:
                self.truncated_count += 1
        return self.score_pairs(pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Returns the log-likelihood of each entire text, summed over windows of the context."""
        request_indices = []
        pairs = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, context_len=1
            )
            for window in windows:
                request_indices.append(index)
                pairs.append(utils.make_disjoint_window(window))
        totals = [0.0] * len(requests)
        likelihoods = self.score_pairs(pairs)
        for index, (log_likelihood, _) in zip(request_indices, likelihoods, strict=True):
            totals[index] += log_likelihood
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        """Returns a response to each request. Requests with equal options share batches."""
        indices_by_options = collections.defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_options[repr(request.args[1])].append(index)
        responses = [""] * len(requests)
        for indices in indices_by_options.values():
            prompts_by_seed = {index: requests[index].args[0] for index in indices}
            task_options = requests[indices[0]].args[1]
            group_responses = self._generate_responses(prompts_by_seed, task_options)
            for index, response in zip(indices, group_responses, strict=True):
                responses[index] = response
        return responses

    def _generate_responses(
        self, prompts_by_seed: Mapping[int, str], task_options: dict[str, Any]
    ) -> list[str]:
        options: dict[str, Any] = dict(normalize_gen_kwargs(task_options))
        stop_strings = [*options.pop("until"), *self._generation_config.stop_strings]
        max_new_tokens = options.pop("max_gen_toks")
        sampling_options = self._create_sampling_options(options)
        if max_new_tokens >= self.max_length:
            raise InputError(
                f"a task requests {max_new_tokens} new tokens, but the model's context is "
                f"{self.max_length}"
            )

        def has_stop_string(tokens: list[int]) -> bool:
            text = self._tokenizer.decode(tokens, keep_special=True)
            return find_first_stop(text, stop_strings) is not None

        max_prompt_length = self.max_length - max_new_tokens
        prompts = []
        for seed, text in prompts_by_seed.items():
            tokens = self.tok_encode(text) or [self.prefix_token_id]
            if len(tokens) > max_prompt_length:
                tokens = tokens[-max_prompt_length:]
                self.truncated_count += 1
            bans = self._generation_config.create_bans(tokens, self._end_tokens)
            prompts.append(
                Prompt(
                    tokens, max_new_tokens, seed, is_done=has_stop_string, get_banned_tokens=bans
                )
            )
        generated = self._generate_tokens(prompts, sampling_options)
        return [self._decode_response(tokens, stop_strings) for tokens in generated]

    def _create_sampling_options(self, task_options: Mapping[str, Any]) -> SamplingOptions:
        """Returns the task's options, with the generation config's as defaults."""
        options = dict(task_options)
        defaults = self._generation_config
        is_sampling = options.pop("do_sample")
        temperature = options.pop("temperature", defaults.temperature or 1.0)
        sampling_options = SamplingOptions(
            vocab_size=self._tokenizer.vocab_size,
            temperature=temperature if is_sampling else 0.0,
            top_k=options.pop("top_k", defaults.top_k),
            end_tokens=self._end_tokens,
            top_p=options.pop("top_p", defaults.top_p),
            keep_end_token=True,
            min_p=options.pop("min_p", defaults.min_p),
            repetition_penalty=options.pop("repetition_penalty", defaults.repetition_penalty),
        )
        if options:
            raise InputError(
                f"a task requests {', '.join(options)} in generation, which isn't implemented"
            )
        remedy = "export the run as hf, and score that with the harness's own back end"
        defaults.validate_implemented(sampling_options.temperature > 0, remedy)
        return sampling_options

    def _decode_response(self, tokens: list[int], stop_strings: list[str]) -> str:
        """Returns the text before the first stop string, without special tokens.

        A stop string may be a special token, so it is located before those are removed.
        """
        tokenizer = self._tokenizer
        stop_index = find_first_stop(tokenizer.decode(tokens, keep_special=True), stop_strings)
        if tokens and tokens[-1] in self._end_tokens:
            tokens = tokens[:-1]
        special_texts = [
            text for text, token in tokenizer.special_tokens.items() if token in tokens
        ]
        if special_texts and stop_index is not None:
            response = tokenizer.decode(tokens, keep_special=True)[:stop_index]
            response = re.sub("|".join(map(re.escape, special_texts)), "", response)
        else:
            response = tokenizer.decode(tokens)[:stop_index]
        return postprocess_generated_text(response, stop_strings, None)
