"""Wire formats in and out: HTTP itself, then one folder for each format."""
