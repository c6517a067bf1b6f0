"""Decides, on rows that the search never saw, which variant may be promoted."""
