"""The one ladder that picks an implementation, for a program, a scan or a routine."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxscatter._backends.environment import Cards, Environment
from jaxscatter._backends.gpu import driver, local_memory, self_test_runner
from jaxscatter._core.program import Options
from jaxscatter._scalarize.arrays import MAX_OPERATIONS
from jaxscatter._scalarize.ir import Scope
from jaxscatter._scalarize.scalars import Unsupported

# The driver reserves a kernel's local memory for every thread that the card can hold, outside JAX's pool, and keeps it.
# An 8 GB card holds up to 48 * 1,536 threads, for which this is 576 MiB of the quarter that JAX leaves free.
_LOCAL_BYTES = 8 << 10
# Reserved beyond the estimate. The driver always has this much, so a body that seems to need none reserves nothing.
SPARE_BYTES = 1 << 10
# For a GPU each operation is traced as scalar JAX, so a body takes many times as long to compile as on a CPU.
_GPU_OPERATIONS = 40_000
KERNELS = {"cpu": "native", "cuda": "pallas"}
PARTITIONED = "XLA can partition only its own operations over Auto mesh axes"


class Refusal(enum.Enum):
    """The refusals that are an error where a kernel was asked for."""

    OBSTACLE = enum.auto()
    UNSUPPORTED = enum.auto()


class Choice(NamedTuple):
    name: str
    reason: str
    refusal: Refusal | None = None


class Candidate(NamedTuple):
    """What the ladder asks of some work. Each function takes the implementation that is wanted.

    Attributes:
        obstacle: why no kernel of ours is meant for it.
        why_slower: why XLA is faster, if it is.
        code: builds the scalar code of the user's function, if there is any to check. Raises `Unsupported`.
        why_slower_on_card: the same as `why_slower`, by what the GPU's code shows once it is built.
    """

    options: Options
    obstacle: str | None
    is_empty: bool
    why_slower: Callable[[str], str | None] = lambda wanted: None
    code: Callable[[str], Scope | None] = lambda wanted: None
    why_slower_on_card: Callable[[], str | None] = lambda: None


def wanted(options: Options, environment: Environment) -> str:
    return options.implementation or KERNELS.get(environment.platform, "xla")


def climb(job: Candidate, environment: Environment) -> Choice:
    """The implementation that serves. It neither raises nor warns."""
    named = job.options.implementation
    kernels = wanted(job.options, environment)
    if named == "xla":
        return Choice("xla", "it was asked for")
    if reason := obstacle(kernels, environment, job.obstacle):
        return Choice("xla", reason, Refusal.OBSTACLE)
    if job.is_empty:
        return Choice("xla", "an array is empty, so there is nothing for a kernel to do")
    if not named and (reason := job.why_slower(kernels)):
        return Choice("xla", reason)
    try:
        code = job.code(kernels)
    except Unsupported as error:
        reason = str(error) if error.located else f"its operands and results: {error}"
        return Choice("xla", reason, Refusal.UNSUPPORTED)
    if named:  # Whoever names the GPU kernels may have a card with room for more.
        return Choice(named, "it was asked for")
    on_card = code if kernels == "pallas" else None
    if on_card and (reason := too_large_for_a_thread(on_card)):
        return Choice("xla", reason, Refusal.UNSUPPORTED)
    if on_card and (reason := job.why_slower_on_card()):
        return Choice("xla", reason)
    verdict = self_test_verdict(environment.cards)
    if verdict is not None and verdict.failure:
        return Choice("xla", verdict.failure)
    if on_card and (reason := _reserve_local_memory(on_card, environment.cards)):
        return Choice("xla", reason)
    return Choice(kernels, f"the default on {environment.platform}")


def enforce(choice: Choice, name: str, options: Options, *, function: str, warns: bool = True) -> Choice:
    """Raises if a kernel was asked for and refused, and else warns if the user's `function` was at fault."""
    named = options.implementation
    if choice.refusal is Refusal.OBSTACLE and named:
        raise ValueError(
            f"{name}: implementation={named!r} cannot serve, because {choice.reason}. Leave implementation as None, or "
            'pass "xla".'
        )
    if choice.refusal is Refusal.UNSUPPORTED:
        message = f"{name} cannot become a kernel, because of {choice.reason}"
        if named:
            raise NotImplementedError(f'{message}. Change {function}, or pass implementation="xla".')
        if warns:
            advice = 'It runs as plain XLA; implementation="xla" does so without this warning.'
            warnings.warn(f"{message}. {advice}", stacklevel=1)
    return choice


def obstacle(kernels: str, environment: Environment, own: str | None = None) -> str | None:
    """Why an implementation of ours cannot run here at all. The work may have an obstacle of its `own`."""
    if kernels not in ("interpret", KERNELS.get(environment.platform)):
        return f"the platform is {environment.platform}"
    if own:
        return own
    if environment.is_exported:
        return "an exported module must run without jaxscatter"
    if environment.is_partitioned:
        return PARTITIONED
    return card_obstacle(environment.cards) if kernels == "pallas" else None


def card_obstacle(cards: Cards) -> str | None:
    """Why no kernel can run on these cards. Mosaic aborts the process in these cases, so they must not reach it."""
    if cards.sm < 75:
        return f"the card is sm_{cards.sm}, and the kernels need sm_75"
    if cards.sm < 90 and jax.__version_info__ < (0, 11):
        return f"on sm_{cards.sm} the kernels need JAX 0.11 or later"
    if cards.sm < 90 and not cards.is_default:
        return f"on sm_{cards.sm} the kernels need the card to be JAX's default device"
    if cards.highest_id >= 8:
        return f"Mosaic GPU takes only the cards 0 to 7, and this process has card {cards.highest_id}"
    return None


def self_test_verdict(cards: Cards) -> self_test_runner.Verdict | None:
    """The outcome of this process's self-test. None where it is skipped."""
    return None if card_obstacle(cards) else self_test_runner.verdict(cards)


def _reserve_local_memory(code: Scope, cards: Cards) -> str | None:
    """Reserves the local memory for some scalar code, or says that a card has no room for it."""
    needed = local_memory.local_bytes(code)
    if needed and not all(driver.reserve_local_memory(x.local_hardware_id, needed + SPARE_BYTES) for x in cards.real):
        return f"the card has no room outside JAX's pool for {needed} bytes of local memory in each thread"
    return None


def longest_body(platform: str) -> int:
    """The estimated length past which a body is cut. The code that is built can be three times as long."""
    return (_GPU_OPERATIONS if platform == "cuda" else MAX_OPERATIONS) // 3


def too_large_for_a_thread(code: Scope) -> str | None:
    needed = local_memory.local_bytes(code)
    if needed > _LOCAL_BYTES:
        return f"its local memory: about {needed} bytes in each GPU thread, where the limit is {_LOCAL_BYTES}"
    if code.size() > _GPU_OPERATIONS:
        return f"its length: over {_GPU_OPERATIONS} scalar operations, which is the limit on a GPU"
    return None
