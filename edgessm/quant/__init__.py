"""Passes that store a graph's weights and state in fewer bits."""
