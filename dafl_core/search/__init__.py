"""Predicts the cost and the error of candidate students, and selects among them."""
