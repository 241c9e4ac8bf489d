"""The agent: messages, the loop, `query()` and `AgentClient`."""
