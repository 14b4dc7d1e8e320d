"""Which replica gets a call: where its prompt is probably cached, unless load there costs more."""
