"""Run `python -m benchmarks` from the checkout. docs/performance.md has the method."""
