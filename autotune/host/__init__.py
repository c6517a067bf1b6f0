"""This machine: its hardware, its timing lock and fresh processes on it."""
