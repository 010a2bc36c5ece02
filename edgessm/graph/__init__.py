"""The typed step graph, and the interpreter that defines what it means."""
