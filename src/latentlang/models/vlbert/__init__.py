"""VL-BERT for document classification."""
