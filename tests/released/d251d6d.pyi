# What the manual of d251d6d shows of the Python API. test_manual.py holds today's code to it.
#
# A parameter before `/` is one that the manual passes only by position, or under another name. A
# default of `...` is not checked here: the manual states none, or it is a setting's. A class has an
# `__init__` only if the manual shows how to make one. A class named after a module holds its names.

# Hosts

def open_host(options=None, *, parent=None): ...
async def login(host, server, *, open_url=..., timeout=300): ...
async def logout(host, server): ...

class HostOptions:
    def __init__(
        self,
        *,
        mcp_servers=...,
        setting_sources=...,
        strict_mcp_config=False,
        plugins=...,
        env=...,
        cwd=...,
        mcp_timeout=...,
        startup_wait=...,
        nonblocking=...,
        connect_timeout=...,
        tool_timeout=...,
        tool_idle_timeout=...,
        max_output_tokens=...,
        tool_search=...,
        discovery_cache=...,
        lazy=...,
        idle_stop=...,
        hooks=...,
        close_grace=...,
        term_grace=...,
        max_message_size=...,
        max_connections=...,
        output_dir=...,
        cache_dir=...,
        token_dir=...,
        ssl_context=...,
        stderr=...,
        roots=...,
        on_elicitation=...,
        on_sampling=...,
        on_log=...,
        log_level=...,
        extensions=...,
    ): ...

class HookMatcher:
    def __init__(self, matcher=None, hooks=..., timeout=None, on_failure=None): ...

class StdioServer:
    def __init__(
        self, command, args=(), *, env=..., cwd=..., always_load=..., timeout=..., disabled=...
    ): ...

class RemoteServer:
    def __init__(
        self,
        url,
        *,
        type=...,
        headers=...,
        auth=...,
        oauth=...,
        always_load=...,
        timeout=...,
        disabled=...,
    ): ...

class Host:
    servers, tools, startup
    async def call_tool(
        self,
        name,
        arguments=None,
        *,
        meta=None,
        on_progress=None,
        on_elicitation=None,
        on_sampling=None,
    ): ...
    def search_tools(self, query, max_results=5): ...
    async def wait_ready(self, server): ...
    def watch(self): ...
    def watch_tools(self): ...
    async def add_server(self, name, config): ...
    async def reconnect(self, server): ...
    async def set_enabled(self, server, enabled): ...
    async def reload_config(self): ...
    async def remove_server(self, server): ...
    async def list_resources(self, server): ...
    async def list_resource_templates(self, server): ...
    async def list_prompts(self, server): ...
    async def read_resource(
        self, server, uri, *, meta=None, on_progress=None, on_elicitation=None, on_sampling=None
    ): ...
    async def get_prompt(
        self,
        server,
        name,
        arguments=None,
        *,
        meta=None,
        on_progress=None,
        on_elicitation=None,
        on_sampling=None,
    ): ...
    async def complete(
        self, server, argument, value="", *, prompt=None, template=None, context=None
    ): ...
    def subscribe(self, server, *uris): ...
    async def list_skills(self, server): ...
    async def get_skill(self, server, uri): ...
    async def read_skill(self, skill, path="SKILL.md"): ...
    async def request(self, server, method, params=None): ...

class ServerStatus:
    name, status, scope, error, failure, challenge, can_sign_in, cached, server_info
    protocol_version, capabilities, instructions, tools, config
    def to_dict(self): ...

class Failure:
    kind, cause, fix, http_status, exit_code, code, data, retry_after, stderr, stdout

class Skill:
    server, uri, name, description, frontmatter, files

class ToolInfo:
    name, server, tool, title, description, input_schema, output_schema, annotations, icons
    execution, meta, extra, always_load, read_only, needs_a_person, app_only

class Startup:
    duration, waits

class StartupWait:
    server, phase, reason, limit, waited, status

# The gateway

def open_gateway(
    host,
    *,
    allowed_tools=None,
    disallowed_tools=(),
    search=False,
    ranker=None,
    token=None,
    allowed_hosts=(),
): ...

class Gateway:
    async def __call__(self, scope, receive, send, /): ...
    async def serve_http(self, port, address="127.0.0.1"): ...
    async def serve_stdio(self, stream=None): ...

# In-process tools

def tool(name, description, input_schema, annotations=None): ...
def create_sdk_mcp_server(name, version="1.0.0", tools=None, timeout=None): ...

class SdkMcpTool: ...

class ToolAnnotations:
    def __init__(self, *, readOnlyHint=..., maxResultSizeChars=...): ...

# Agents

def query(*, prompt, options=None, host=None): ...

class AgentClient:
    host
    def __init__(self, options=None, *, host=None): ...
    async def __aenter__(self): ...
    async def connect(self, stream=..., /): ...
    async def disconnect(self): ...
    async def query(self, prompt): ...
    def receive_response(self): ...
    def receive_messages(self): ...
    async def interrupt(self): ...
    async def set_model(self, model): ...
    async def set_permission_mode(self, mode): ...
    async def get_context_usage(self): ...
    async def get_transcript(self): ...
    async def get_mcp_status(self): ...
    async def get_server_info(self): ...
    async def reconnect_mcp_server(self, server_name): ...
    async def toggle_mcp_server(self, server_name, enabled): ...

class AgentOptions(HostOptions):
    def __init__(
        self,
        *,
        model=...,
        fallback_model=...,
        thinking=...,
        effort=...,
        betas=...,
        system_prompt=...,
        max_turns=...,
        max_budget_usd=...,
        prices=...,
        output_format=...,
        session_store=...,
        session_id=...,
        resume=...,
        continue_conversation=...,
        fork_session=...,
        load_timeout_ms=60000,
        auto_compact=True,
        include_partial_messages=False,
        ranker=...,
        allowed_tools=...,
        disallowed_tools=...,
        permission_mode=...,
        can_use_tool=...,
        permission_prompt_tool_name=...,
        tools=...,
    ): ...

class Ranker:
    async def rank(self, query, tools, scores): ...

class EmbeddingRanker:
    def __init__(self, model=...): ...

class SessionStore:
    async def append(self, key, entries): ...
    async def load(self, key): ...

class SqliteSessionStore:
    checks_parent
    def __init__(self, path=None): ...
    async def append(self, key, entries): ...
    async def load(self, key): ...
    async def list_sessions(self, project_key): ...
    async def delete(self, key): ...

async def list_sessions_from_store(store, /, directory=..., limit=..., offset=...): ...
async def get_session_messages_from_store(
    store, /, session_id, directory=..., limit=..., offset=...
): ...
async def delete_session_via_store(store, /, session_id, directory=...): ...

class SDKSessionInfo:
    session_id, summary, first_prompt, cwd, created_at, last_modified

class SessionMessage:
    type, uuid, session_id, message

# Messages and answers

class Message: ...

class SystemMessage:
    subtype, data

class AssistantMessage:
    content, model, usage, stop_reason, message_id

class UserMessage:
    content, tool_use_result

class ResultMessage:
    subtype, is_error, result, errors, terminal_reason, stop_reason, num_turns, usage
    total_cost_usd, model_usage, structured_output, permission_denials, api_error_status
    duration_ms, duration_api_ms, session_id

class TextBlock:
    text

class ThinkingBlock:
    thinking, signature

class ToolUseBlock:
    id, name, input

class ToolResultBlock:
    tool_use_id, content, is_error

class StreamEvent:
    event

class ToolPermissionContext:
    tool_use_id, tool

class PermissionResult: ...

class PermissionResultAllow:
    def __init__(self, *, updated_input=None): ...

class PermissionResultDeny:
    def __init__(self, *, message="", interrupt=False): ...

# Errors

class HostError(Exception): ...
class ConfigError(HostError): ...
class UnknownNameError(HostError, LookupError): ...
class ClosedError(HostError): ...
class AuthError(HostError): ...
class SessionStoreError(HostError): ...
class CLINotFoundError(HostError): ...
class CLIJSONDecodeError(HostError): ...

class CallError(HostError):
    server, may_have_run, failure, code, data

class CallTimeoutError(CallError): ...

class ModelError(HostError):
    kind, status
    def __init__(self, message, /, *, kind=..., status=...): ...

class ResultError(HostError):
    subtype, errors, data

ClaudeAgentOptions = AgentOptions
ClaudeSDKClient = AgentClient
ClaudeSDKError = HostError
CLIConnectionError = ClosedError
ProcessError = ResultError

class types:
    PermissionMode, CanUseTool, ContentBlock, McpServerConfig, ThinkingConfig, HookInput, SessionKey

class models:
    class AnthropicModel:
        def __init__(
            self,
            name=None,
            *,
            api_key=...,
            base_url=...,
            client=...,
            headers=...,
            env=...,
            max_tokens=...,
            max_retries=4,
            context_window=...,
            extra_body=...,
            native_tool_search=...,
        ): ...
        async def __aenter__(self): ...
        async def reply(self, request, on_event=None): ...

    class OpenAIResponsesModel:
        def __init__(
            self,
            name,
            *,
            api_key=...,
            base_url=...,
            client=...,
            headers=...,
            env=...,
            max_tokens=None,
            max_retries=4,
            context_window=...,
            extra_body=...,
            native_tool_search=...,
        ): ...
        async def __aenter__(self): ...
        async def reply(self, request, on_event=None): ...

    class OpenAIModel:
        def __init__(
            self,
            name,
            *,
            api_key=...,
            base_url=...,
            client=...,
            headers=...,
            env=...,
            max_tokens=None,
            max_retries=4,
            context_window=...,
            extra_body=...,
            max_tools=128,
        ): ...
        async def __aenter__(self): ...
        async def reply(self, request, on_event=None): ...

    class Model:
        async def reply(self, request, on_event=None): ...

    class ModelRequest:
        system, messages, tools, prefix_id
        deferred, references, additions, thinking, effort, betas  # By way of its docstring.

    class ModelReply:
        def __init__(self, *, content, stop_reason=..., model=..., usage=..., id=...): ...

    class Price:
        def __init__(
            self, *, input, output, cache_read=..., cache_write=..., cache_write_1h=...
        ): ...

class testing:
    def tool_call(name, /, **arguments): ...
    def sweep_cancellation(scenario, *, seeds=(0, 1, 2), every=1, mock_clock=True): ...

    class ScriptedModel:
        requests
        def __init__(self, turns, *, delay=0, append_only=False): ...

    class FakeServer:
        ready_after, down, needs_auth, starts, calls, connections
        def __init__(
            self,
            tools=None,
            *,
            ready_after=...,
            down=...,
            needs_auth=...,
            type=...,
            scope=...,
            url=...,
            always_load=...,
            timeout=...,
            disabled=...,
        ): ...
        def crash(self): ...
        def set_tools(self, tools): ...
