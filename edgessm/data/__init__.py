"""Event files and simulated streams."""
