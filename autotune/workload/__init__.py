"""The user's model, data, splits and metric."""
