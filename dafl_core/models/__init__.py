"""Classifiers: architectures, checkpoints, hooks, blocks, profiling and device selection."""
