"""Validation, atomic writes, hashing and Hub uploads."""
