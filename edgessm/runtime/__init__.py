"""Engines and sessions. Nothing here imports torch."""
