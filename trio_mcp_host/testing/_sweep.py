"""Cancels a scenario at every checkpoint in turn, and checks that it leaves nothing behind."""

import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio
import trio.testing

from ._leaks import watch_for_leaks

STOP_LIMIT = 0.25
_REAL_CLOCK_STOP_LIMIT = 5.0  # Longer, so that a busy machine does not fail the test.


def sweep_cancellation(
    scenario: Callable[[], Awaitable[object]],
    *,
    seeds: Iterable[int] = (0, 1, 2),
    every: int = 1,
    mock_clock: bool = True,
) -> int:
    """Run `scenario` in full, then cancelled at its first checkpoint, its second, and so on.

    Checkpoints are counted across all of the scenario's tasks. Call this from a synchronous test,
    because it calls `trio.run`.

    Args:
        scenario: An async function. It should build its own fakes, so that each run has new ones.
        seeds: The sweep is repeated for each seed, which fixes the order in which Trio runs tasks.
        every: Try only every nth checkpoint, to save time.
        mock_clock: Run on a `MockClock`. Pass False if there are real processes or sockets.

    Returns:
        The number of runs that were cancelled.

    Raises:
        AssertionError: A run raised anything but the cancellation, took more than 0.25 s to stop (5
            s on a real clock), or left a task, a descriptor, a temporary file or, on Linux, a
            process. The message has the seed and the checkpoint.

    Example:
        async def scenario():
            async with open_host(HostOptions(mcp_servers={"db": FakeServer()})) as host:
                await host.call_tool("mcp__db__sleep", {"seconds": 60})

        sweep_cancellation(scenario)
    """
    cancelled = 0
    for seed in seeds:
        _run_once(scenario, seed, math.inf, mock_clock)
        for checkpoint in itertools.count(1 + seed % every, every):
            if not _run_once(scenario, seed, checkpoint, mock_clock):
                break
            cancelled += 1
    return cancelled


def _run_once(
    scenario: Callable[[], Awaitable[object]], seed: int, checkpoint: float, mock_clock: bool
) -> bool:
    """Run and check the scenario once. Return whether it got as far as `checkpoint`."""
    trial = _Trial(checkpoint, STOP_LIMIT if mock_clock else _REAL_CLOCK_STOP_LIMIT)
    clock = trio.testing.MockClock(autojump_threshold=0) if mock_clock else None
    when = "not cancelled" if checkpoint == math.inf else f"cancelled at checkpoint {checkpoint}"
    try:
        with _seeded_scheduler(seed), watch_for_leaks(orphans=not mock_clock) as find_leaks:
            problems = trio.run(trial.run, scenario, clock=clock) + find_leaks()
    except Exception as error:
        raise AssertionError(f"seed {seed}, {when}: {error!r} came out") from error
    if problems:
        raise AssertionError(f"seed {seed}, {when}: {'; '.join(problems)}")
    return trial.cancelled_at is not None


@contextlib.contextmanager
def _seeded_scheduler(seed: int) -> Iterator[None]:
    """Make Trio run ready tasks in an order that depends only on `seed`."""
    # Trio has this switch and this generator for Hypothesis, but they are private. Import them
    # here, so that if Trio moves them, only the sweep breaks.
    from trio._core import _run as scheduler

    was, state = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    vars(scheduler)["_ALLOW_DETERMINISTIC_SCHEDULING"] = True
    scheduler._r.seed(seed)
    try:
        yield
    finally:
        vars(scheduler)["_ALLOW_DETERMINISTIC_SCHEDULING"] = was
        scheduler._r.setstate(state)


class _Trial(trio.abc.Instrument):
    """One run of a scenario. It counts task steps to cancel at the right one, and tracks tasks."""

    def __init__(self, checkpoint: float, limit: float) -> None:
        self.cancelled_at: float | None = None
        self._steps_left = checkpoint
        self._limit = limit
        self._scope = trio.CancelScope()
        self._tasks: set[trio.lowlevel.Task] = set()
        self._exits = trio.lowlevel.ParkingLot()

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        self._tasks.add(task)

    def task_exited(self, task: trio.lowlevel.Task) -> None:
        self._tasks.discard(task)
        self._exits.unpark_all()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._steps_left -= 1
        if self._steps_left == 0:
            self.cancelled_at = trio.current_time()
            self._scope.cancel()

    async def run(self, scenario: Callable[[], Awaitable[object]]) -> list[str]:
        """Run the scenario, and describe any slowness in stopping and any task that is left."""
        trio.lowlevel.add_instrument(self)
        with self._scope:
            await scenario()
        self._steps_left = math.inf
        problems = []
        since = trio.current_time() if self.cancelled_at is None else self.cancelled_at
        if (took := trio.current_time() - since) > self._limit:
            problems.append(f"it took {took:g} s to stop")
        # A query that was dropped without `async with` needs a moment to stop its own task.
        with trio.move_on_after(self._limit):
            while self._tasks:
                await self._exits.park()
        return problems + [f"task {task.name} is left" for task in self._tasks]
