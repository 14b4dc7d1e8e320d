"""TGI's own routes, over any backend, so that its clients only have to change a URL."""
