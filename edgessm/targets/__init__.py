"""The machines that engines run on, and their compilers."""
