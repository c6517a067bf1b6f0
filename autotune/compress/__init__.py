"""Module -> smaller module."""

CUTS_FILE = "cuts.pt"  # beside a cut module; named here for those that must not import torch
