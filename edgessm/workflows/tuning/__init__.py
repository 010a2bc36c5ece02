"""The parts of `edgessm tune`."""
