"""`reshard`: the ranks agree on what they have and want, a pure schedule joins the two, and a runner moves the data."""
