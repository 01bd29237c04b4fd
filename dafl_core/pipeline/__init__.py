"""Joins the training engine to storage. torch is imported on the first attribute access."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
