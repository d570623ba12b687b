"""How a save runs: its steps, each rank's duties, and saving in the background."""
