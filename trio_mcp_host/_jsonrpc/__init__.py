"""This package speaks JSON-RPC: it frames and parses messages, and matches replies to requests.

It knows nothing of tools. Start with `peer.py`.

Real servers send more than clean JSON-RPC, and the host accepts whatever has one clear meaning.

On stdout, the host:
- skips banners, log lines, JSON logs and terminal escapes, even with no newline before a message;
- reads indented JSON over many lines as one message;
- takes a message with no newline after it, as in `Content-Length` framing, after a pause of 20 ms
  (the host itself always writes one message to a line);
- reads CRLF, a byte-order mark, a batch, and several messages on one line;
- ignores its own request, if that is echoed or quoted in a log.

In text, the host:
- reads invalid UTF-8 and lone surrogates as U+FFFD;
- keeps a raw tab or other control character in a string (on stdio, a raw newline breaks the
  message);
- reads `NaN`, `Infinity` and `1e999` as `null`.

In a message, the host:
- accepts a missing `jsonrpc` member, `null` for unused members, and an empty error beside a result;
- matches an id that comes back as a string or a float;
- reports an error that is only a string;
- drops a reply to a notification, and a second or late reply;
- reads `null` or `[]` as an empty result;
- answers an unreadable request with an error, and skips an unreadable notification.
"""
