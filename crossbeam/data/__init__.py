"""Data sources, the order of their examples, and the readers of each kind of data.

The top level holds what every kind shares: the sampler, sources, file discovery, train/eval splits
and content hashes. Each subpackage reads one kind: `text`, `chat`, `tabular`, `image`, `volume`.
"""
