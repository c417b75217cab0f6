"""What the replacements for chains of launches share: one view of the kernels' arguments, and the tree's tables."""

from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from lab import Arguments, Buffer, Unsupported
from variants.rigid.replacing import decline_if_set, require_known_launch

# The sums over the tree are unrolled, so the time to compile a kernel grows with the number of bodies or dofs.
_MAX_NODES = 256
# Only sleeping trees need these, and some kernels get another array under the same name.
_SLEEP_ARGUMENTS = ("body_treeid", "tree_awake_in")


def kernel_patterns(source_hashes: Mapping[str, str]) -> tuple[str, ...]:
    """Return the `replaces` of a family for these kernels."""
    return tuple(f"{kernel}.*" for kernel in source_hashes)


def chain_arguments(a: Arguments, source_hashes: Mapping[str, str], optional: Collection[str] = ()) -> Any:
    """Return the arguments of all the kernels as attributes of one object, or decline the chain.

    Arguments with one name, apart from `_in` and `_out`, must be one array. An output must overlap no other array.
    """
    require_known_launch(a, source_hashes)
    if missing := [kernel for kernel in source_hashes if kernel not in {*a.replaced_launches, *optional}]:
        raise Unsupported(f"The program did not launch '{missing[0]}' with the rest of the chain.")
    arguments = {}
    fields: dict[str, Any] = {}
    for kernel, launch in a.replaced_launches.items():
        if "enable_sleep" in launch.constants:
            decline_if_set(a, kernel, "enable_sleep", "sleeping trees")
        for name, value in getattr(a, kernel).items():
            if name in _SLEEP_ARGUMENTS:
                continue
            arguments[name] = fields.setdefault(_field_of(name), value)
            if _identity(arguments[name]) != _identity(value):
                raise Unsupported(f"'{kernel}' has another '{_field_of(name)}' than the kernels before it.")
    storages = [value.storage for value in fields.values() if isinstance(value, Buffer)]
    for name, value in arguments.items():
        if name.endswith("_out") and storages.count(value.storage) > 1:
            raise Unsupported(f"The output '{_field_of(name)}' overlaps another argument.")
    return SimpleNamespace(**arguments)


def _field_of(argument: str) -> str:
    return argument.removesuffix("_in").removesuffix("_out")


def _identity(value: Any) -> Any:
    """Return something that is equal for two arguments exactly if they are the same array or number."""
    if not isinstance(value, Buffer):
        return value
    return (value.storage, value.offset, value.shape) if value.size else value.shape


def chain_arrays(original_outputs: Mapping[str, np.ndarray]) -> Any:
    """Return the arrays that the original kernels left, as attributes that have the names of their arguments."""
    return SimpleNamespace(**{path.partition(".")[2]: array for path, array in original_outputs.items()})


def body_parents(body_subtreenum: np.ndarray) -> np.ndarray:
    """Return each body's parent, from the sizes of the subtrees. The world body's is -1."""
    parents = np.full(len(body_subtreenum), -1)
    for body, size in enumerate(body_subtreenum):
        parents[body + 1 : body + size] = body
    return parents


def dof_tree(parents: np.ndarray, dof_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each dof's parent, and for each body the last dof that moves it. Either is -1 if there is none."""
    dof_parents: list[int] = []
    last_dofs = np.full(len(parents), -1)
    for body in range(1, len(parents)):
        last_dofs[body] = last_dofs[parents[body]]
        for _ in range(dof_counts[body]):
            dof_parents.append(last_dofs[body])
            last_dofs[body] = len(dof_parents) - 1
    return np.array(dof_parents, int), last_dofs


def tree_macro(parents: np.ndarray, nodes: str) -> str:
    """Return a tree as the template arguments that tree_sums.h takes, or decline. `nodes` says what they are."""
    require_tree_size(len(parents), nodes)
    return ",".join(map(str, parents))


def require_tree_size(count: int, nodes: str) -> None:
    """Decline a tree that is empty or too large. `nodes` says what it is made of."""
    if not 0 < count <= _MAX_NODES:
        raise Unsupported(f"It takes 1 to {_MAX_NODES} {nodes}, and this model has {count}.")
