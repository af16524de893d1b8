"""Reads a kernel's PTX, and the host code that launches it."""

import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Instruction:
    """`@!guard op.modifiers operands`. An operand is a string, or a tuple of them for `{a, b}` and `a|b`."""

    op: str
    modifiers: tuple[str, ...]
    operands: tuple
    guard: str | None
    text: str


@dataclasses.dataclass(frozen=True)
class Program:
    """`labels` gives positions in `code`, `jump_tables` the labels for `brx`, and `variables` each state space.

    `constants` has the bytes of each initialised global array; LLVM makes one of a chain of comparisons.
    """

    code: list[Instruction]
    labels: dict[str, int]
    jump_tables: dict[str, list[str]]
    variables: dict[str, str]
    parameters: list[str]
    constants: dict[str, bytes]


@dataclasses.dataclass(frozen=True)
class Launch:
    """`arguments` gives, for each parameter of the kernel, its position among the custom call's buffers."""

    blocks: int
    block_size: int
    shared_bytes: int
    arguments: list[int]


def _operand(text):
    return tuple(re.findall(r"[^{}|,\s]+", text)) if text[0] == "{" or "|" in text else text.replace(" ", "")


def _instruction(statement):
    guard, opcode, rest = re.fullmatch(r"(?:@(!?[%\w]+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
    op, *modifiers = opcode.split(".")
    operands = tuple(map(_operand, re.findall(r"{[^}]*}|\[[^\]]*\]|[^,\s]+", rest)))
    return Instruction(op, tuple(modifiers), operands, guard, " ".join(statement.split()))


def _constants(ptx):
    arrays = re.findall(r"\.global\s+\.align\s+\d+\s+\.b8\s+([\w$]+)\[(\d+)\](?:\s*=\s*{([^}]*)})?", ptx)
    return {name: bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0") for name, size, values in arrays}


def parse(ptx):
    """The one kernel in `ptx`."""
    text = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx, flags=re.MULTILINE)
    text = re.split(r"^\s*\.(?:section|file)\s", text[text.index(".entry") :], flags=re.MULTILINE)[0]
    head, _, body = text.partition("{")
    declarations = re.findall(r"\.(shared|local)\s+\.align\s+\d+\s+\.b8\s+([\w$]+)", ptx)
    program = Program(
        code=[],
        labels={},
        jump_tables={},
        variables={name: space for space, name in declarations},
        parameters=re.findall(r"\.param\b[^,)]*?([\w$]+)\s*[,)]", head),
        constants=_constants(ptx),
    )
    for statement in body.split(";"):
        # Braces between statements only scope temporary registers.
        statement, label = statement.strip().lstrip("{} \t\n"), None
        while match := re.match(r"([\w$]+):(?!:)[\s{}]*", statement):
            label, statement = match[1], statement[match.end() :]
            program.labels[label] = len(program.code)
        if statement.startswith(".branchtargets"):
            program.jump_tables[label] = re.findall(r"[\w$]+", statement)[1:]
        elif statement and not statement.startswith((".reg", ".local", ".shared", ".pragma")):
            program.code.append(_instruction(statement))
    return program


def parse_launch(host):
    """The launch that Mosaic's host code makes."""
    call = re.search(r"call \w+ @mosaic_gpu_(?:launch_kernel|build_kernel_spec)\(.*", host)
    sizes = [int(size) for size in re.findall(r"i32 (\d+)", call[0])]
    grid, block, shared_bytes = sizes[:3], sizes[6:9], sizes[9]
    if grid[1:] != [1, 1] or block[1:] != [1, 1]:
        raise NotImplementedError(f"a grid of {grid} blocks of {block} threads")
    # The function loads each buffer's address from an array, and stores the kernel's parameters in order.
    function = host[host.rindex("\ndefine ", 0, call.start()) : call.start()]
    offsets = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %\d+, i32 (\d+)", function))
    loaded = {name: int(offsets.get(slot, 0)) for name, slot in re.findall(r"(%\d+) = load ptr, ptr (%\d+)", function)}
    arguments = [loaded[name] for name in re.findall(r"store ptr (%\d+),", function) if name in loaded]
    return Launch(grid[0], block[0], shared_bytes, arguments)
