"""Classifiers: architectures, checkpoints, hooks, profiling and device selection."""
