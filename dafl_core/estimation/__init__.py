"""Estimates a student's agreement with its teacher from generated images."""
