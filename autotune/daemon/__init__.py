"""Keeps a registry's models optimised, unattended."""
