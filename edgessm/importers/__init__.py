"""From other people's checkpoints to modules."""
