"""The on-disk format of runs and sweeps. No other package names a stored file or key."""
