"""The passes over a function once it is built: follow aliases, drop dead code, split loops and share memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jaxscatter._core import debugging
from jaxscatter._scalarize import ir_tools, spreading
from jaxscatter._scalarize.ir import WRITES, Node, Order, Scope, Slot, Spots


def finish(function: Scope) -> Scope:
    """Makes a function ready for a target, in place."""
    steps: list[Callable[[Scope], None]] = [_drop_dead_code]
    marked = [node for node in function.walk() if node.op == "while" and node.detail.order is not Order.SERIAL]
    if marked:
        diverting = [] if marked[0].builder.team else [spreading.divert_disabled_writes]
        marking = [*diverting, _drop_dead_code, spreading.split_loops]
        steps = [_follow_aliases, *marking, _drop_dead_code, _share_memory]
    elif any(node.op in WRITES for node in function.walk()):
        steps = [_follow_aliases, _drop_dead_code, _share_memory]
    _verify(function, after="building")
    for run in steps:
        run(function)
        _verify(function, after=run.__name__)
    return function


def _verify(function: Scope, after: str) -> None:
    try:
        if debugging.VERIFIES:
            ir_tools.verify(function)
    except debugging.VerificationError as error:
        error.add_note(f"After {after}:\n{ir_tools.text(function)}")
        raise


def _drop_dead_code(function: Scope) -> None:
    needed: set[Node] = set()
    _mark(function, needed)
    # A put at the end of a loop's iteration is needed by a fetch at the start of the next, which is marked after it.
    marked = 0
    while len(needed) != marked and any(node.op == "scratch" for node in needed):
        marked = len(needed)
        _mark(function, needed)
    _sweep(function, needed)


def _share_memory(function: Scope) -> None:
    _share_slots(function, free=[])


def slots(function: Scope) -> list[Slot]:
    """The memory that a finished function needs."""
    return list(dict.fromkeys(node.detail for node in function.walk() if node.op == "scratch"))


def scratch_bytes(function: Scope) -> int:
    return sum(slot.length * slot.dtype.itemsize for slot in slots(function))


def _follow_aliases(scope: Scope) -> None:
    scope.nodes = [node for node in scope.nodes if node.op != "put" or node.args[0].op != "alias"]
    for node in scope.nodes:
        while node.op == "deposit" and node.args[0].op == "alias":
            node.args = (*node.args[0].args, *node.args[1:])
        for inner in node.scopes:
            _follow_aliases(inner)


def _mark(scope: Scope, needed: set[Node]) -> None:
    """Adds to `needed` what the scope's results and its needed writes use."""
    needed.update(scope.results)
    for node in reversed(scope.nodes):
        if node in needed or _writes_any(node, needed):
            needed.add(node)
            needed.update(node.args)
            for inner in node.scopes:
                _mark(inner, needed)


def _writes_any(node: Node, needed: set[Node]) -> bool:
    """Whether a node, or one inside it, writes to an output or to an array that is needed."""
    if node.op in WRITES:
        return node.args[0].op == "output" or node.args[0] in needed
    return any(_writes_any(inner, needed) for scope in node.scopes for inner in scope.nodes)


def _sweep(scope: Scope, needed: set[Node]) -> None:
    """Keeps the needed nodes. A deposit in the element's own memory becomes fetches, sums and a put."""
    kept: list[Node] = []
    for node in scope.nodes:
        if node in needed:
            is_own_deposit = node.op == "deposit" and node.args[0].op == "scratch"
            kept += _as_put(node) if is_own_deposit else [node]
            for inner in node.scopes:
                _sweep(inner, needed)
    scope.nodes = kept


def _as_put(deposit: Node) -> Iterator[Node]:
    array, base, enabled, *values = deposit.args
    spots: Spots = deposit.detail
    sums = []
    for offset, value in zip(spots.offsets, values, strict=True):
        old = Node(deposit.builder, op="fetch", dtype=array.dtype, args=(array, base), detail=offset)
        sums.append(Node(deposit.builder, op="add", dtype=array.dtype, args=(old, value)))
        yield old
    yield from sums
    yield Node(deposit.builder, op="put", dtype=array.dtype, args=(array, base, enabled, *sums), detail=spots)


def _share_slots(scope: Scope, free: list[Slot]) -> None:
    """Gives each array of a scope the slot of one that is no longer needed, where there is one."""
    own = {node for node in scope.nodes if node.op == "scratch"}
    last_use = {}
    for node in scope.nodes:
        for user in (node, *(inner for nested in node.scopes for inner in nested.walk())):
            if user.args and user.args[0] in own:
                last_use[user.args[0]] = node
    ends: dict[Node, list[Node]] = {}
    for array, node in last_use.items():
        ends.setdefault(node, []).append(array)
    for node in scope.nodes:
        if node.op == "scratch":
            node.detail = _reused(node.detail, free)
        for inner in node.scopes:
            _share_slots(inner, free)
        free += [array.detail for array in ends.get(node, ())]


def _reused(wanted: Slot, free: list[Slot]) -> Slot:
    """Takes the free slot that is nearest in length, and lengthens it if need be."""
    fitting = [slot for slot in free if slot.dtype == wanted.dtype and slot.length <= 4 * wanted.length]
    if not fitting:
        return wanted
    slot = min(fitting, key=lambda slot: abs(slot.length - wanted.length))
    free.remove(slot)
    slot.length = max(slot.length, wanted.length)
    return slot
