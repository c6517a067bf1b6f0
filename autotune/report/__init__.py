"""A search's record, told to people and programs."""
