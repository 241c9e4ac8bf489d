"""This module opens a conversation from an application's options.

`query` and `AgentClient` both start here. The options, the models and the stored conversation are
checked first, so that a mistake in any of them is reported before a server starts.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from .._code.tool import check_code_mode
from .._concurrency import hidden_nursery, preload
from .._config.settings import read_settings
from .._errors import ConfigError
from .._facade.host import Host, read_servers
from .._host.fleet import open_fleet
from .._policy.permissions import Allowances
from .._policy.policy import Verdict
from . import options as agent_options
from . import programs, web
from .conversation import Conversation, ModelClients, name_of_model
from .cost import Ledger
from .definitions import own_model
from .delegation import Delegation
from .options import AgentOptions
from .resuming import open_journal, with_store

if TYPE_CHECKING:
    from .structured import OutputFormat


@contextlib.asynccontextmanager
async def open_conversation(
    options: AgentOptions, host: Host | None
) -> AsyncIterator[tuple[Conversation, Delegation]]:
    """Yield a conversation that has all its built-in tools, and the owner of its subagents.

    Its servers are started here, unless `host` is given. If the options bring more servers than
    `host` has, those run in a child of that host.
    """
    agent_options.check(options)
    await check_code_mode(options.code_mode, options.code_limits)
    opens_host = host is None
    if host:
        opens_host = agent_options.brings_servers(options, host._fleet)
        options, settings = agent_options.on_shared_host(options, host._fleet)
    else:
        settings = read_settings(options)
    options = await with_store(agent_options.translated(options), settings.env)
    async with contextlib.AsyncExitStack() as stack:
        output_format = await _read_output_format(options)
        if options.on_elicitation or options.on_sampling:
            # Load it now, so that a server's question does not spend a call's deadline on the
            # import.
            await preload("mcp_types")
        models = ModelClients(settings, stack, Ledger(options.prices, options.max_budget_usd))
        model = await models.get(options.model)
        web.check(options, model)
        fallback = await models.get(options.fallback_model) if options.fallback_model else None
        compact_model = await models.get(options.compact_model) if options.compact_model else None
        for name, agent in (options.agents or {}).items():
            try:
                its = await models.get(given) if (given := own_model(agent)) else model
            except ConfigError as error:
                raise ConfigError(f"agents[{name!r}] has a model of its own: {error}") from None
            await Ledger(options.prices, agent.maxBudgetUsd).admit(its, name_of_model(its))
        loaded = await read_servers(options, settings) if opens_host else None
        configs = loaded.servers if loaded else []
        servers = {*(host.servers if host else ()), *(config.name for config in configs)}
        Allowances(frozenset(options.allowed_tools), Verdict.ASK).check(servers)
        journal = await open_journal(options, settings.cwd, models.ledger)
        if loaded:
            opening = open_fleet(options, settings, loaded, host._fleet if host else None)
            host = Host(await stack.enter_async_context(opening))
        assert host
        conversation = Conversation(
            host, options, settings, models, model, fallback, compact_model, journal, output_format
        )
        stack.push_async_callback(conversation.outputs.aclose)
        if options.ranker and conversation.toolbox.searching:
            nursery = await stack.enter_async_context(hidden_nursery())
            stack.callback(nursery.cancel_scope.cancel)
            nursery.start_soon(host._fleet.embed_in_background, options.ranker)
        programs.equip(conversation)
        yield conversation, Delegation(conversation)


async def _read_output_format(options: AgentOptions) -> "OutputFormat | None":
    """The checked `output_format`. Its module is imported late, as `jsonschema` is slow to load."""
    if options.output_format is None:
        return None
    await preload(f"{__package__}.structured")
    from .structured import OutputFormat

    return OutputFormat(options.output_format)
