"""Other ranks as a Supplier, and the public calls `reshard` and `reshard_into`."""
