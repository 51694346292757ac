"""Requests that Python's clients do not send."""

import http.client
import json
from urllib.parse import urlsplit

# Java's default client sends these with every request, and so does `curl --http2`.
_UPGRADE = {
    "Connection": "Upgrade, HTTP2-Settings",
    "Upgrade": "h2c",
    "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA",
}


def assert_an_offer_of_http2_is_passed_over(url, **headers):
    """Twice on one connection: with a length, and chunked."""
    connection = http.client.HTTPConnection(urlsplit(str(url)).netloc, timeout=200)
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    for sent in (body, iter([body])):
        kind = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", sent, _UPGRADE | kind | headers)
        reply = connection.getresponse()
        assert json.load(reply)["usage"]["completion_tokens"] == 1 and reply.version == 11
    connection.close()
