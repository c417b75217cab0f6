"""Basic blocks, in an order in which always running the lowest one reconverges threads as early as possible."""

from dataclasses import dataclass, field

from lab.formats.ptx import Instruction
from lab.ptx.inline import Flat, names_in

EXIT = -1
BARRIERS = ("bar", "barrier")
MEETINGS = ("shfl", "vote", "match", "redux", "mma", "wmma", "ldmatrix", "stmatrix", "movmatrix")
_JUMPS = ("bra", "brx", "ret", "exit", "end")


@dataclass(eq=False)
class Block:
    """`successors` are the targets of the last instruction, then the block that it falls into.

    A latch holds no instructions. It follows a `loop`'s sites, and is where threads gather for the next trip.
    """

    sites: range
    successors: list[int] = field(default_factory=list)
    loop: list[int] = field(default_factory=list)


def is_meeting(instruction: Instruction) -> bool:
    """Whether the instruction waits for other threads of its warp."""
    return instruction.opcode in MEETINGS or (instruction.opcode == "bar" and "warp" in instruction.modifiers)


def is_barrier(instruction: Instruction) -> bool:
    """Whether the instruction waits for other warps."""
    return instruction.opcode in BARRIERS and not {"warp", "arrive"}.intersection(instruction.modifiers)


def is_jump(instruction: Instruction) -> bool:
    """Whether the instruction ends a basic block."""
    return instruction.opcode in _JUMPS


def ordered_blocks(flat: Flat) -> list[Block]:
    """The blocks that can be reached, the entry first."""
    blocks = _split(flat)
    order = _arrange(blocks, set(range(len(blocks))), [0])
    rank = {old: new for new, old in enumerate(order)} | {EXIT: EXIT}
    for old in order:
        blocks[old].successors = [rank[successor] for successor in blocks[old].successors]
    return [blocks[old] for old in order]


def _split(flat: Flat) -> list[Block]:
    code = flat.instructions
    starts = {0, *flat.labels.values()}
    starts |= {i + 1 for i, instruction in enumerate(code[:-1]) if is_jump(instruction)}
    starts |= {i + n for i, each in enumerate(code) if is_meeting(each) or is_barrier(each) for n in (0, 1)}
    number = {start: n for n, start in enumerate(sorted(starts))}
    blocks = []
    for start, end in zip(number, [*list(number)[1:], len(code)], strict=True):
        last, block = code[end - 1], Block(range(start, end))
        if last.opcode in ("bra", "brx"):
            targets = names_in(last.operands[last.opcode == "brx" :])
            block.successors = [number[flat.labels[target.text]] for target in targets]
        elif is_jump(last):
            block.successors = [EXIT]
        if last.guard or not is_jump(last):
            block.successors.append(number[end])
        blocks.append(block)
    return blocks


def _arrange(blocks: list[Block], members: set[int], entries: list[int]) -> list[int]:
    """Topological order of the strongly connected parts. Each loop is opened at its head and arranged in turn."""
    finished = _postorder({n: blocks[n].successors for n in members}, entries, members.copy())
    predecessors: dict[int, list[int]] = {n: [] for n in finished}
    for n in finished:
        for successor in set(blocks[n].successors) & members:
            predecessors[successor].append(n)
    order, unplaced = [], set(finished)
    for head in reversed(finished):
        part = _postorder(predecessors, [head], unplaced)
        if len(part) > 1 or (part and head in blocks[head].successors):
            latch = len(blocks)
            blocks.append(Block(range(0), [head], [site for n in part for site in blocks[n].sites]))
            for n in part:
                blocks[n].successors = [latch if s == head else s for s in blocks[n].successors]
            part = [*_arrange(blocks, set(part), [head]), latch]
        order += part
    return order


def _postorder(edges: dict[int, list[int]], roots: list[int], unvisited: set[int]) -> list[int]:
    done, stack = [], [(EXIT, iter(roots))]
    while stack:
        following = next((n for n in stack[-1][1] if n in unvisited), None)
        if following is None:
            done.append(stack.pop()[0])
        else:
            unvisited.remove(following)
            stack.append((following, iter(edges[following])))
    return done[:-1]
