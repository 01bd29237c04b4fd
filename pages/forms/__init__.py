"""Forms that are too large for their page's file."""
