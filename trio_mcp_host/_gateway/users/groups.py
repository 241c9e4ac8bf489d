"""This module checks the groups of tools, each of which is served at `/mcp/NAME`."""

import re
from collections.abc import Mapping, Sequence

from ..._errors import ConfigError
from ..._host.fleet import Fleet
from ..._policy.policy import Policy
from ..._values import is_list
from ..control import control_page
from ..links import PAGES
from ..offer import policy_for


def group_policies(fleet: Fleet, groups: Mapping[str, Sequence[str]] | None) -> dict[str, Policy]:
    """Return each group's policy. Combined with a user's, it can only take tools away."""
    if not isinstance(groups, Mapping | None):
        raise ConfigError("groups must map names to rules, such as {'docs': ['wiki__*']}")
    policies = {}
    for name, rules in (groups or {}).items():
        if not (isinstance(name, str) and re.fullmatch("[A-Za-z0-9_-]{1,64}", name)):
            raise ConfigError(f"a group's name has letters, digits, _ and -, and {name!r} has not")
        if name in ("mcp", PAGES) or control_page(name):
            raise ConfigError(f"the gateway uses /{name} itself; give the group another name")
        if not is_list(rules):
            raise ConfigError(f"group {name!r} needs a list of rules, such as ['db__*']")
        policies[name] = policy_for(fleet, rules, ())
    return policies
