"""What the `cuda` and `tensorrt` back ends are made of."""
