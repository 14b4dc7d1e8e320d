"""A chat page that explains each answer."""
