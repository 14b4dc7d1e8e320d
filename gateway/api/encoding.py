"""Former home of these."""

from gateway.core.large_json import as_list, encoded_items, listed

__all__ = ["as_list", "encoded_items", "listed"]
