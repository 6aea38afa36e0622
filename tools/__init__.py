"""What the demo, the tests and the benchmarks share, and the helpers of ./dev."""
