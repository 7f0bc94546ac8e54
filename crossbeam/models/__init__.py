"""The models, as Flax NNX modules. They depend on neither a dataset nor the training loop."""
