"""Writers for the parts of a bundle."""
