"""The CUDA back end: its printer, the schedule of phases, and the device code."""
