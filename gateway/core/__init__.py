"""The request, the events and the errors that every other layer speaks."""
