"""Running text: tokenizers, token stores and shards, and the split into training and evaluation.

Start with `dataset.py`. It gets the tokens of a list of files from `source_loader.py`, which reads
them from one of three locations:

- `token_shards.py`: files that another project has tokenized;
- `prepared_store.py`: the output of `crossbeam prepare`;
- `token_cache.py`: this machine's cache, which is filled on first use.

The last two share the format in `token_store.py`.
"""
