"""Module -> smaller module."""
