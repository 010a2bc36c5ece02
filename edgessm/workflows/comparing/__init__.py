"""The parts of `edgessm compare`."""
