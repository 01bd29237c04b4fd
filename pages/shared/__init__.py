"""Code that the pages share. It is in a subdirectory because every pages/*.py is a page."""
