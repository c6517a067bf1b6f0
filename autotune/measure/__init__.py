"""Time, memory and score of anything with a `predict`. Knows no backend."""
