"""Reading users' files and data sets."""
