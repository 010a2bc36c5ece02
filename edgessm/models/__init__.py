"""One file per model family, and the tasks that any of them can be trained for."""
