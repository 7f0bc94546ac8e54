"""The training loop and its components. Nothing here names a model or a workload.

Start with `train_eval.py`. `assembly.py` builds the components that it uses.
"""
