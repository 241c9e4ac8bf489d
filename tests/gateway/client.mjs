// The official TypeScript client, in one era, on a gateway that has server-everything as `e`:
//   node client.mjs NPM_FOLDER REVISION (URL | COMMAND...)
import { createRequire } from "node:module";

const [folder, revision, target, ...args] = process.argv.slice(2);
const require = createRequire(`${folder}/`);
const { Client, StreamableHTTPClientTransport } = require("@modelcontextprotocol/client");
const { StdioClientTransport } = require("@modelcontextprotocol/client/stdio");

const mode = revision < "2026" ? "legacy" : { pin: revision };
const options = { capabilities: { elicitation: {} }, versionNegotiation: { mode } };
const client = new Client({ name: "test", version: "1" }, options);
const headers = { authorization: `Bearer ${process.env.TRIO_MCP_HOST_TOKEN}` };
let asked = false;
let progress = 0;
client.setRequestHandler("elicitation/create", async () => {
  asked = true;
  return { action: "decline" };
});
await client.connect(
  target.startsWith("http://")
    ? new StreamableHTTPClientTransport(new URL(target), { requestInit: { headers } })
    : new StdioClientTransport({ command: target, args, env: process.env }),
);
await client.listTools();
const echo = await client.callTool({ name: "e__echo", arguments: { message: "hi" } });
await client.callTool(
  { name: "e__trigger-long-running-operation", arguments: { duration: 0.2, steps: 2 } },
  { onprogress: () => progress++ },
);
await client.callTool({ name: "e__trigger-elicitation-request", arguments: {} });
const { uri } = (await client.listResources()).resources[0];
const read = await client.readResource({ uri });
const prompt = await client.getPrompt({ name: "e__simple-prompt" });
const seen = {
  revision: client.getNegotiatedProtocolVersion(),
  echo: echo.content[0].text,
  progress: progress > 0,
  asked,
  read: read.contents[0].uri === uri,
  prompt: prompt.messages.length > 0,
};
await client.close();
console.log(JSON.stringify(seen));
