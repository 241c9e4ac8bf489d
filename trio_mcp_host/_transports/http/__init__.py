"""This package has the two HTTP transports, `streamable.py` and `sse.py`, and what they share.

Real servers and proxies depart from the specification, and the host accepts whatever has one clear
meaning.

In responses, the host:
- goes by what a body holds, if JSON is labelled as an event stream, or the reverse, or not at all;
- finds the messages among pings, `[DONE]`, other event names and CR line ends, and without a last
  blank line;
- takes a whole reply, even if `Content-Length` is too large or the last chunk is missing;
- closes a response 1 s after the reply, if the server keeps it open;
- goes on after at most 2 s, whether a notification gets 200, 204, `null`, an error or no answer;
- follows a redirect that only adds a slash but names the server's inner scheme or port, by taking
  the new path on the old origin, and remembers it.

With streamable HTTP, the host:
- takes a reply on the standing stream after a 202, and fails the call if that stream is lost;
- stays connected if the first GET gets an error, a page or JSON, and tries three times if the cause
  may pass;
- renews the session after a 400 that names the session or says "not initialized", unless it says
  "already";
- keeps the session, and fails only the call, after a 404 or 400 whose error is about the request.

With legacy SSE, the host:
- posts to the stream's origin if the endpoint names an inner one, and after a 404 tries the
  stream's path prefixes;
- takes replies in the body of a POST if the handshake's reply came there, and otherwise ignores the
  body.
"""
