"""One HTTP request over plain ASGI, whatever its wire format."""
