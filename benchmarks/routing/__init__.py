"""Time to first token behind the gateway and its peers. docs/routing.md has the method."""
