"""The trivial MCP server that every contestant talks to: `server.py [stdio|http] [TOOLS]`."""

import json
import sys


def answer(message, tools):
    if "id" not in message:
        return None
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        info = {"name": "trivial", "version": "1"}
        version = params["protocolVersion"]
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
    elif method == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        names = ["echo", *(f"get_report_{number}" for number in range(1, tools))]
        about = "Return the text that it is given, as {} does, without changing it."
        listed = [{"name": n, "description": about.format(n), "inputSchema": schema} for n in names]
        result = {"tools": listed}
    elif method == "tools/call":
        text = params["arguments"]["text"] * params["arguments"].get("times", 1)
        result = {"content": [{"type": "text", "text": text}]}
    else:
        error = {"code": -32601, "message": "Method not found"}
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error}).encode()
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode()


def serve_stdio(tools):
    for line in sys.stdin.buffer:
        if reply := answer(json.loads(line), tools):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()


def serve_http(tools):
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def respond(self, status, body=b""):
            head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\n"
            self.wfile.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)

        def do_POST(self):
            reply = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))), tools)
            self.respond(200 if reply else 202, reply or b"")

        def do_GET(self):
            self.respond(405)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}/mcp", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve = serve_http if sys.argv[1:2] == ["http"] else serve_stdio
    serve(int(sys.argv[2]) if sys.argv[2:] else 1)
