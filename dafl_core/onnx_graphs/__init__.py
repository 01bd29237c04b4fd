"""Imports, exports, edits and times ONNX graphs. Only the importer and exporter need torch."""
