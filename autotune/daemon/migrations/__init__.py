"""The queue's schema, by Alembic. A released revision never changes."""
