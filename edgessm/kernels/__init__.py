"""From a step graph to fused loops, and from those to C."""
