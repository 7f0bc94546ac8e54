"""The components that several built-in workloads share."""
