"""Wire formats in and out, one file per route family."""
