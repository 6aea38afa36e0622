"""Benchmarks, run by ./dev bench. docs/performance.md has their method and figures."""
