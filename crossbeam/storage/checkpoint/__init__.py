"""Checkpoints: Orbax stores the arrays, and crossbeam commits and verifies them.

A checkpoint is the directory `checkpoints/STEP/`, which holds:

- the item `weights`, with the model's arrays by path;
- the item `training`, with the rest of the train state;
- `record.json`, the `CheckpointMetadata`, which is written last and so commits the checkpoint.

Under LoRA the frozen weights are a third item, `base`. It is stored once, in `base/HASH/`, for all
the checkpoints that share it.
"""
