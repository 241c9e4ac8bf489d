"""Defines the limits on the time, memory, calls and output of one program."""

import attrs

from .._errors import ConfigError


@attrs.frozen(kw_only=True)
class CodeLimits:
    """The limits of one program in code mode. A program that reaches a limit is stopped.

    Attributes:
        run_time: Seconds in which the program computes, by the wall clock. Waits for tools and for
            people do not count.
        sleep_time: Seconds in which the program only sleeps, as it may between polls.
        memory: Bytes of the program's heap. The same limit applies separately to the arguments of
            its unanswered calls.
        calls: Calls of tools, searches and reads of saved results. A `gather` that would pass this
            limit begins none of its calls.
        output: Bytes that the program prints, including its last expression.

    Raises:
        ConfigError: If a limit is not a positive number, or a count is not a whole number.

    Example:
        options = AgentOptions(code_mode=True, code_limits=CodeLimits(calls=100))
    """

    run_time: float = 30.0
    sleep_time: float = 300.0
    memory: int = 256 * 2**20
    calls: int = 5000
    output: int = 4 * 2**20

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            is_time = name.endswith("_time")
            if type(value) not in (int, float if is_time else int) or not 0 < value < 2**40:
                kind = "a number of seconds" if is_time else "a whole number"
                raise ConfigError(f"the code limit {name} is {value!r}; it must be {kind} above 0")
