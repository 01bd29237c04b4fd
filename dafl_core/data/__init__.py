"""Readers of datasets, images and tables. NumPy and Pillow; torchvision only to download."""
