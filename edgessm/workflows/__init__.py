"""The jobs that join the parts. Each command is one function here."""
