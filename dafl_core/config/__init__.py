"""Run and sweep configuration, recipes and input limits. Standard library only."""
