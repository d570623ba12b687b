"""Objects in a tree: how their state is taken, matched with what was saved, and given back."""
