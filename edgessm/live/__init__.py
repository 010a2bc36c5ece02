"""The parts of a run that answers events as they arrive. Nothing here imports torch."""
