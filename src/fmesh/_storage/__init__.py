"""Files in directories and object stores. No other package calls the file system, and this one does not use torch."""
