"""Evaluation of any predict function. NumPy and ONNX Runtime only."""
