"""`Link`, which moves trees between two separately launched jobs."""
