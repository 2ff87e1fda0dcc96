"""The transforms, a file for each idea."""
