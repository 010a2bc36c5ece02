"""From a torch module to its step graph."""
