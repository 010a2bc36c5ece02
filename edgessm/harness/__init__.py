"""The tools that measure an engine. A tool's folder has its function, measurements and report."""
