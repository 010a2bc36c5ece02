"""What the tools and the export share: streams, the error measure, latency and quality."""
