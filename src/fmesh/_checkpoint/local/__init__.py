"""The local tier of a Series: each step in the hosts' own folders, with a copy of each file on one other host."""
