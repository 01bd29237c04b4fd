"""HTML, charts and translations for the pages and the report. It does not import Streamlit."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
