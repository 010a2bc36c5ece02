"""Original events, kept so that a state can be rebuilt and an output traced to its causes."""
