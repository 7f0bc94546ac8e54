"""Converts between crossbeam's models and Hugging Face's model directories.

`families/` has one declarative table for each architecture. `config_conversion` applies it to
config.json, and `tensor_mapping` to the weights, in both directions.
"""
