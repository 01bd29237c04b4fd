"""Speed, memory and accuracy measurements. docs/benchmarks.md holds the current figures."""
