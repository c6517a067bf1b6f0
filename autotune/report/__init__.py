"""A search, told to people and programs."""
