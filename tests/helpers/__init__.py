"""Code that tests and browser benchmarks share."""
