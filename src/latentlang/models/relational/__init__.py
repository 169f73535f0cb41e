"""The relational model, for descriptions of two objects and their relation."""
