"""How much of a schema each engine's grammar keeps, by that engine's own compiler."""
