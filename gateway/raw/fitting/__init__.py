"""Fits a chat to a template that would refuse it or drop part of it. See docs/templates.md."""
