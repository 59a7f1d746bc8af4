"""Checking a model: each norm against the reference, and its outputs against a baseline."""
