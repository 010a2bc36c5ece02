"""What keeps a damaged state from being served: checks, monitors and reset policies."""
