"""Benchmarks, run by ./dev bench. README.md in this folder has their methods."""
