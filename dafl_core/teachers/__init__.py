"""Loads a user's teacher from any supported source, and checks its stated input."""
