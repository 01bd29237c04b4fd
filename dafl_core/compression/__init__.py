"""Student construction, structured pruning and training-free compression baselines."""
