"""The built-in recipes and studies, installed as package data."""
