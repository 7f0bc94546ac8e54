"""The PyTorch programs that crossbeam is compared with. Each runs as a separate process."""
