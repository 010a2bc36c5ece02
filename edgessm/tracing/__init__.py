"""From a torch module to its step graph."""

from edgessm.tracing.trace import trace

__all__ = ["trace"]
