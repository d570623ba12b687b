"""A series of steps under one root: what is there, which stay, and the calls."""
