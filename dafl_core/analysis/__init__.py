"""Analyses of trained models, and the numbers on the Losses page."""
