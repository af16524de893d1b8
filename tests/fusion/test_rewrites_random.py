"""Random programs near the patterns that `js.fuse` rewrites. Whether or not one is rewritten, its values stay JAX's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxscatter as js
from jaxscatter._primitives import notes
from jaxscatter._transforms.explanation import Explanation
from tests.fusion import test_rewrites as known
from tests.fusion.test_fuse import on_the_cpu
from tests.helpers import assert_close

pytestmark = on_the_cpu

# Each name stands for one of its forms. The first holds no name, and ends the expansion.
GRAMMAR = {
    "ROWS": ["e", "PICKED", "PICKED", "SCALED", "jnp.tanh(LAYER)", "(PICKED - PICKED)"],
    "PICKED": ["x[s]", "x[IDS]", "jnp.take(x, IDS, axis=0, fill_value=2)", "js.gather(x, IDS)", "(2 * x)[IDS]"],
    "SCALED": ["x[r]", "(ROWS * e[:, :1])", "jnp.where(IDS[:, None] > 3, ROWS, 0)", "(ROWS / (1 + e[:, 1:2] ** 2))"],
    "IDS": ["s", "r"],
    "LAYER": ["(e @ w[:16])", "(ROWS @ w[16:32])", "(ROWS @ w[:16].T + w[3])", "(jnp.hstack([ROWS, ROWS, ROWS]) @ w)"],
    "MESSAGE": [
        "e",
        "LAYER",
        "LAYER",
        "(LAYER * e[:, 2:3] + 1)",
        "jnp.where(IDS[:, None] < 6, LAYER, 0)",
        "(LAYER + ROWS)",
    ],
    "NETWORK": [
        "e",
        "jax.ops.segment_sum(MESSAGE, IDS, 12)",
        "js.segment_sum(MESSAGE, IDS, 12)",
        "e[:12].at[IDS].add(MESSAGE, mode='clip').at[IDS].add(MESSAGE)",
        "jnp.zeros((12, 16)).at[IDS].add(MESSAGE)",
    ],
    "RANK": ["sums", "(sums - 1)", "(sums - 1)", "(RANK + 2)", "jnp.minimum(RANK, PLACE)", "(RANK - keep)"],
    "PLACE": ["40", "39", "-1", "0", "7", "-99"],
    "TEST": ["keep", "keep", "keep", "(keep & (RANK < PLACE))", "(keep | (sums == PLACE))", "(x > 0)"],
    "INDEX": ["sums", "jnp.where(TEST, RANK, PLACE)", "jnp.where(~TEST, PLACE, RANK)", "(RANK * TEST)"],
    "MODE": ["'drop'", "'clip'"],
    "VALUE": ["x", "jnp.arange(len(x))", "jnp.where(x > 5, 3, x)", "x[x]", "(x * 0.5).astype(int)"],
    "PACKED": ["x", "x[:40].at[INDEX].set(VALUE, mode=MODE)", "(x[:40].at[INDEX].set(VALUE, mode=MODE)[:9], sums[-1])"],
    "ZERO": [
        *(
            "g",
            "g",
            "(NUMBER * ZERO)",
            "(ZERO / NUMBER)",
            "(ZERO * ZERO)",
            "(ZERO - ZERO)",
            "jnp.clip(ZERO, -1, NUMBER)",
        ),
        *(
            "(FACTOR * ZERO)",
            "jnp.where(rate > 1, ZERO, ZERO)",
            "jnp.where(STATE > 0, ZERO / jnp.sqrt(STATE + 1e-3), 0)",
        ),
    ],
    "NUMBER": ["0.1", "rate", "-2.0", "(ZERO ** 2).sum()"],
    "STATE": ["s", "t", "t"],
    "FACTOR": ["s", "jnp.where(STATE > 0, lax.rsqrt(STATE + 1e-3), 0)", "jnp.where(t < 0, 1, lax.rsqrt(t + 1))"],
    "STEP": ["w", "(w - ZERO, t)", "(ZERO + w + ZERO, t)", "w + ZERO"],
}


def expanded(random, text, depth):
    def form(name):
        forms = GRAMMAR[name]
        return expanded(random, random.choice(forms[depth == 4 :] if depth > 0 else forms[:1]), depth - 1)

    return re.sub(r"\b[A-Z]{3,}\b", lambda found: form(found[0]), text)


def function_of(random, template):
    source = expanded(random, template, depth=4)
    print(source)  # pytest shows it if the test fails.
    return eval(source, {"jax": jax, "jnp": jnp, "lax": lax, "js": js})


def network(random):
    return known.with_gradient(function_of(random, "lambda x, e, w, s, r: NETWORK")), [known.network(random)]


def compaction(random):
    function = function_of(random, "lambda keep, x: (lambda sums: PACKED)(jnp.cumsum(keep))")
    x = random.integers(-99, 99, 150).astype("i4")
    return function, [(random.random(150) < share, x) for share in (0, 0.03, 0.2, 0.6, 1)]


def optimiser(random):
    step = known.step_of(function_of(random, "lambda w, s, g, rate: (lambda t: STEP)(s + g * g)"))
    tables = known.tables(random)
    return step, [(*tables, np.array(rate, "f4")) for rate in (0.3, 2, 0, np.inf)]


@pytest.mark.parametrize("draw", [network, compaction, optimiser])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_values(native, draw, seed):
    """Programs are drawn until one is rewritten."""
    random = np.random.default_rng(seed)
    for _ in range(50):
        function, arguments = draw(random)
        with notes.recording() as noted:
            lowered = jax.jit(js.fuse(function)).lower(*arguments[0])
        if Explanation.of(noted).rewrites:
            break
    else:
        pytest.fail("no program was rewritten")
    ours, stock = lowered.compile(), jax.jit(function)
    for args in arguments:
        assert_close(ours(*args), stock(*args), 1e-4, scale=lambda x: max(known.largest(x), 1))
