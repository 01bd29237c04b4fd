"""Silences other libraries' log records for the duration of a call."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_logging(level: int) -> Iterator[None]:
    """Discards records up to `level`, and then restores the caller's configuration."""
    root = logging.getLogger()
    disabled_level, handler = root.manager.disable, logging.NullHandler()
    # Without a handler, a call of `logging.warning` would run `logging.basicConfig`.
    root.addHandler(handler)
    logging.disable(max(level, disabled_level))
    try:
        yield
    finally:
        logging.disable(disabled_level)
        root.removeHandler(handler)
