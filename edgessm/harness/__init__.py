"""Measurements of an engine."""
