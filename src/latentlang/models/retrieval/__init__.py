"""L3 with concept retrieval."""
