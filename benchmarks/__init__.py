"""Races the champion against its peers. See docs/benchmarks.md."""
