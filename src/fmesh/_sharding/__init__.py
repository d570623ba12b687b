"""Which box of a tensor each rank holds, and which pieces make up another box."""
