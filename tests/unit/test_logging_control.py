import logging

from dafl_core.logging_control import suppress_logging


def test_callers_configuration_is_restored(monkeypatch):
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    logging.disable(logging.INFO)
    try:
        with suppress_logging(logging.ERROR):
            assert not root.isEnabledFor(logging.ERROR)
            logging.warning("as ONNX Runtime's quantizer does")
        assert (root.manager.disable, root.handlers) == (logging.INFO, [])
    finally:
        logging.disable(logging.NOTSET)
