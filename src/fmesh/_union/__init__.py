"""How ranks with different trees arrive at one outline, and check that what they share is equal."""
