"""What is stored. Each format is a `Source`, and `opening` says which one a location holds."""
