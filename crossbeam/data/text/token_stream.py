"""Tokenizes text files into one stream, and records the position and hash of each document."""

import array
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from crossbeam.data.text import document_reader
from crossbeam.data.text.document_reader import TextChunk
from crossbeam.data.text.token_sequences import DocumentIndex
from crossbeam.data.text.tokenization import Tokenizer
from crossbeam.storage.content_hash import create_block_hasher

# The characters that are tokenized in one call, which bounds memory.
BATCH_CHARACTERS = 2**21
# A chunk takes memory however short it is, so it counts as this many more characters.
CHUNK_OVERHEAD_CHARACTERS = 64
# A tokenizer may mark the start of a text, as SentencePiece does with a space. A chunk that
# continues a document is therefore tokenized after this word, whose tokens are then dropped.
CONTINUATION_PREFIX = "a"


class StreamSummary(NamedTuple):
    """What `DocumentEncoder.encode_files` has written."""

    documents: DocumentIndex
    has_end_token: bool  # Whether the text of the last document itself ends with the EOS token.


@dataclasses.dataclass(frozen=True)
class DocumentEncoder:
    """Converts files to tokens. Its fields are all that determines the result.

    Attributes:
        tokenizer: The tokenizer.
        text_column: The column that holds the text, in files that are tables.
        prefix_ids: The tokens with which each document starts.
    """

    tokenizer: Tokenizer
    text_column: str
    prefix_ids: Sequence[int] = ()

    @property
    def cache_key(self) -> list[object]:
        """The encoder's identity, as JSON."""
        return [self.tokenizer.identity, self.text_column, list(self.prefix_ids)]

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        """The smallest type that holds every token id."""
        return np.min_scalar_type(self.tokenizer.vocab_size - 1)

    @property
    def separator_ids(self) -> list[int]:
        """The tokens between two documents: the EOS token, unless that is also the prefix."""
        eos_id = self.tokenizer.eos_id
        return [] if eos_id is None or list(self.prefix_ids) == [eos_id] else [eos_id]

    def encode_files(
        self, files: Sequence[str], write: Callable[[bytes], None], is_continuation: bool = False
    ) -> StreamSummary:
        """Tokenizes `files`, with exactly one EOS token between two documents.

        Args:
            files: Text files or tables.
            write: Receives the stream, as consecutive buffers of `dtype` values.
            is_continuation: Whether the stream follows another one, so that a separator precedes
                its first document too.
        """
        dtype = self.dtype
        prefix = np.array(self.prefix_ids, dtype).tobytes()
        separator = np.array(self.separator_ids, dtype).tobytes()
        bounds = array.array("q")
        hashes = array.array("Q")
        document_hasher = create_block_hasher()
        written_bytes = 0
        # An EOS token at the end of a chunk. A separator replaces it if a new document follows.
        deferred_eos = b""
        for tokens, starts_document in self._tokenize_chunks(files):
            content = tokens.astype(dtype).tobytes()
            leading_separator = b""
            if starts_document:
                if bounds or is_continuation:
                    leading_separator = separator
                bounds.append((written_bytes + len(leading_separator)) // dtype.itemsize)
                hashes.append(0)
                document_hasher.reset()
                if not content.startswith(prefix):
                    content = prefix + content
            else:
                content = deferred_eos + content
            deferred_eos = b""
            if len(tokens) and tokens[-1] == self.tokenizer.eos_id:
                deferred_eos = content[-dtype.itemsize :]
                content = content[: -dtype.itemsize]
            write(leading_separator + content)
            written_bytes += len(leading_separator) + len(content)
            document_hasher.update(content)
            hashes[-1] = document_hasher.intdigest()
        write(deferred_eos)
        bounds.append((written_bytes + len(deferred_eos)) // dtype.itemsize)
        documents = DocumentIndex(np.asarray(bounds), np.asarray(hashes, np.uint64))
        return StreamSummary(documents, has_end_token=bool(deferred_eos))

    def _tokenize_chunks(self, files: Sequence[str]) -> Iterator[tuple[np.ndarray, bool]]:
        """Yields the tokens of each chunk, and whether the chunk starts a document."""
        for batch in self._read_batches(files):
            texts = [
                text if starts_document else CONTINUATION_PREFIX + text
                for text, starts_document in batch
            ]
            prefix_tokens, *encoded = self.tokenizer.encode([CONTINUATION_PREFIX, *texts])
            for tokens, (text, starts_document) in zip(encoded, batch, strict=True):
                if starts_document:
                    yield tokens, True
                elif np.array_equal(tokens[: len(prefix_tokens)], prefix_tokens):
                    yield tokens[len(prefix_tokens) :], False
                else:  # The prefix has merged with the text.
                    yield self.tokenizer.encode([text])[0], False

    def _read_batches(self, files: Sequence[str]) -> Iterator[list[TextChunk]]:
        """Yields the chunks of `files`, in lists of about `BATCH_CHARACTERS` characters."""
        batch: list[TextChunk] = []
        character_count = 0
        for file in files:
            for chunk in document_reader.read_text_chunks(file, self.text_column):
                batch.append(chunk)
                character_count += len(chunk.text) + CHUNK_OVERHEAD_CHARACTERS
                if character_count >= BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    character_count = 0
        if batch:
            yield batch
