"""An outline is a tree without its data: its nodes, how a live tree becomes one, and its form as JSON."""
