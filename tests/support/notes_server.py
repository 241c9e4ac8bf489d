"""The stdio server `notes`, which the examples of the manual's pages on servers assume."""

import hashlib
import json
import sys

SKILL = "---\nname: tidy\ndescription: Tidy notes.\n---\nSort them by date.\n"
SKILL_URI = "skill://tidy/SKILL.md"
TEXTS = {"notes://today": "Feed the owls.", SKILL_URI: SKILL}
SKILL_FILE = {
    "uri": SKILL_URI,
    "size": len(SKILL),
    "digest": f"sha256:{hashlib.sha256(SKILL.encode()).hexdigest()}",
}
FIXED_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {
            "tools": {},
            "prompts": {},
            "resources": {"subscribe": True},
            "extensions": {"io.modelcontextprotocol/skills": {}},
        },
    },
    "tools/list": {"tools": [{"name": "delete_all", "inputSchema": {"type": "object"}}]},
    "resources/list": {"resources": [{"name": "today", "uri": "notes://today"}]},
    "resources/subscribe": {},
    "skills/list": {
        "skills": [
            {
                "uri": SKILL_URI,
                "frontmatter": {"name": "tidy", "description": "Tidy notes."},
                "resources": [SKILL_FILE],
            }
        ]
    },
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(words):
    return {"type": "text", "text": words}


def result_of(method, params):
    if method == "resources/read":
        return {"contents": [{"uri": params["uri"], "text": TEXTS[params["uri"]]}]}
    if method == "prompts/get":
        content = text(f"Review the notes on {params['arguments']['topic']}.")
        return {"messages": [{"role": "user", "content": content}]}
    if method == "tools/call":
        form = {"type": "object", "properties": {"sure": {"type": "boolean"}}}
        question = {"message": "Delete every note?", "requestedSchema": form}
        send(id="question", method="elicitation/create", params=question)
        answer = json.loads(sys.stdin.readline())["result"]
        return {"content": [text("Deleted." if answer["content"]["sure"] else "Kept.")]}
    return FIXED_RESULTS.get(method)


def main(saved):
    for line in sys.stdin:
        request = json.loads(line)
        method, params = request["method"], request.get("params")
        if "id" not in request:
            continue
        if (result := result_of(method, params)) is None:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})
        else:
            send(id=request["id"], result=result)
        if method == "resources/subscribe":
            send(method="notifications/resources/updated", params={"uri": params["uri"]})
    with open(saved, "w") as file:
        file.write("saved")


def install(folder):
    """Write a `.mcp.json` with this server. Returns the file that the server writes as it exits."""
    saved = folder / "saved.txt"
    entry = {"command": sys.executable, "args": ["-I", __file__, str(saved)]}
    (folder / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": entry}}))
    return saved


if __name__ == "__main__":
    main(sys.argv[1])
