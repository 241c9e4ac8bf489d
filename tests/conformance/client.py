"""The application that the conformance suite runs, with its server's URL as the argument.

It does what any application would, through the public API alone: sign in when the status asks
for it, then use all that the server offers. A scenario's name decides only what a user would
know: which credentials they hold, which arguments to pass, and whether to expect a refusal.
"""

import json
import os
import sys
import time
import uuid

import httpx2
import jwt
import mcp_types
import trio
from mcp.client import oauth

from trio_mcp_host import AuthError, CallError, HostOptions, login, open_host

SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
METADATA_URL = "https://conformance-test.local/client-metadata.json"  # Compared, never fetched.
MAX_LOGINS = 3

# The suite forgives these any error, a crash included. We accept only the right one.
REFUSALS = {
    "auth/scope-retry-limit": "requires more scopes",
    "auth/resource-mismatch": "for a different resource",
    "auth/iss-supported-missing": "has no iss parameter",
    "auth/iss-wrong-issuer": "iss is not",
    "auth/iss-unexpected": "iss is not",
    "auth/iss-normalized": "iss is not",
    "auth/metadata-issuer-mismatch": "has a different issuer",
    "sep-2640-client-verify-digest": "does not match the digest",
    "sep-2640-client-verify-size": "has a size of",
    "sep-2640-client-verify-frontmatter": "does not match the front matter",
}


async def browser(url):
    async with httpx2.AsyncClient(follow_redirects=True) as client:
        await client.get(url)


async def accept(server, params):
    """The user leaves the form as it is."""
    return mcp_types.ElicitResult(action="accept", content={})


async def sample(server, params):
    text = mcp_types.TextContent(type="text", text="Hello.")
    return mcp_types.CreateMessageResult(role="assistant", content=text, model="none")


# Credentials


async def signed_assertion(issuer):
    name, now = CONTEXT["client_id"], int(time.time())
    claims = {"iss": name, "sub": name, "aud": issuer, "exp": now + 60, "jti": str(uuid.uuid4())}
    return jwt.encode(claims, CONTEXT["private_key_pem"], CONTEXT["signing_algorithm"])


async def workload_token(grant):
    return CONTEXT["valid_jwt"]


async def exchanged_id_token(grant):
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": CONTEXT["idp_id_token"],
        "client_id": CONTEXT["idp_client_id"],
        "audience": grant.issuer,
        "resource": grant.resource,
    }
    async with httpx2.AsyncClient() as client:
        response = await client.post(CONTEXT["idp_token_endpoint"], data=form)
    return response.raise_for_status().json()["access_token"]


async def find_issuer(url):
    """A real service is told this with its credentials. The suite leaves it out."""
    discovery = await oauth.OAuthSteps().discover(oauth.StepContext(server_url=url))
    return discovery.authorization_server.issuer


async def own_auth(url, grant, **credentials):
    client = oauth.RegisteredClient(
        issuer=await find_issuer(url), client_id=CONTEXT["client_id"], **credentials
    )
    settings = {url: oauth.ServerSettings(client=client, grant=grant, scopes=[])}
    app = oauth.OAuthApp("conformance", store=oauth.InMemoryOAuthStore(), server_settings=settings)
    return {"auth": app.auth(url, user_id="service")}


async def credentials(url):
    secret = CONTEXT.get("client_secret")
    if "private_key_pem" in CONTEXT:
        return await own_auth(url, oauth.client_credentials, assertion_provider=signed_assertion)
    if "valid_jwt" in CONTEXT:
        return await own_auth(url, oauth.jwt_bearer(workload_token))
    if "idp_id_token" in CONTEXT:
        return await own_auth(url, oauth.jwt_bearer(exchanged_id_token), client_secret=secret)
    if not secret:
        return {"oauth": {"clientMetadataUrl": METADATA_URL}}
    fields = {"clientId": CONTEXT["client_id"], "clientSecret": secret}
    if SCENARIO.startswith("auth/client-credentials"):
        fields["grantType"] = "client_credentials"
    return {"oauth": fields | {"issuer": CONTEXT.get("issuer") or await find_issuer(url)}}


# Using the server


def arguments(host, tool):
    for call in CONTEXT.get("toolCalls", ()):
        if call["name"] == tool.tool:
            return call["arguments"]
    if tool.tool == "json_schema_echo":
        return {"schema": host.tools["mcp__s__json_schema_2020_12_tool"].input_schema}
    samples = {"number": 2, "integer": 2, "boolean": True}
    fields = tool.input_schema.get("properties", {})
    return {
        name: samples.get(fields[name].get("type"), "text")
        for name in tool.input_schema.get("required", ())
    }


async def use_everything(host):
    resources = await host.list_resources("s")  # Fails, saying why, unless it is connected.
    if SCENARIO != "json-schema-ref-no-deref":  # Its server lists a tool, but serves no call.
        for tool in host.tools.values():
            await host.call_tool(tool.name, arguments(host, tool))
    for resource in resources:
        await host.read_resource("s", resource.uri)
    for prompt in await host.list_prompts("s"):
        await host.get_prompt("s", prompt.name)
    for skill in await host.list_skills("s"):
        if SCENARIO != "sep-2640-client-no-prefetch":  # There the user chooses no skill.
            for path in skill.files:
                await host.read_skill(skill, path)


async def converse(url):
    options = HostOptions(
        mcp_servers={"s": {"type": "http", "url": url, **await credentials(url)}},
        strict_mcp_config=True,
        roots=["."],
        on_elicitation=accept,
        on_sampling=sample,
    )
    async with open_host(options) as host:
        for _ in range(MAX_LOGINS):
            try:
                return await use_everything(host)
            except CallError:
                status = host.servers["s"]
                if status.status != "needs-auth" and not status.challenge:
                    raise
            await login(host, "s", open_url=browser)
        return await use_everything(host)


def main():
    expected = REFUSALS.get(SCENARIO)
    try:
        trio.run(converse, sys.argv[1])
    except (AuthError, CallError) as error:
        if expected is None or expected not in str(error):
            raise
    else:
        if expected:
            sys.exit(f"there should have been a refusal: {expected}")
    print("finished")  # The suite reports a client that a signal killed as having exited with 0.


if __name__ == "__main__":
    main()
