"""The image's health check. It cannot see the gateway's flags, so it tries HTTP and then HTTPS."""

import os
import ssl
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

port = int(os.getenv("GATEWAY_PORT") or 8000)
# The certificate does not name the loopback address, and nothing secret is sent.
unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
unverified.check_hostname = False
unverified.verify_mode = ssl.CERT_NONE

for connection in (
    HTTPConnection("localhost", port),
    HTTPSConnection("localhost", port, context=unverified),
):
    with suppress(OSError, HTTPException):
        connection.request("GET", "/healthz")
        sys.exit(connection.getresponse().status != 200)
sys.exit(f"Nothing answers on port {port}. If the gateway has another, set GATEWAY_PORT.")
