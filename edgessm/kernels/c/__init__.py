"""The C back end: its printer, blocks of events, and the primitives of each CPU."""
