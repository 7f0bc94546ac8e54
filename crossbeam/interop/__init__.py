"""Imports weights from Hugging Face, and exports models to it, to ONNX and to StableHLO."""
