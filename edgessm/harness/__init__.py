"""The tools that measure an engine. Each has a folder, with its function in `__init__.py`."""
