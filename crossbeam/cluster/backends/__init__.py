"""One module for each scheduler. `base.py` defines the interface, and `registry.py` the names."""
