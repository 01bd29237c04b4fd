"""The `dafl` command."""
