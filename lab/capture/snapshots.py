"""Takes snapshots of the memory that a launch works on, and turns a snapshot into the inputs of a family."""

import bisect
import keyword
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lab.capture.allocations import Allocation, Allocations
from lab.capture.linked_memory import LinkedMemory, is_id
from lab.capture.task import kernel_stem
from lab.devices.base import Device
from lab.formats.launches import Field, SavedKernel, Snapshot
from lab.model.buffers import Pointer, StoredPointers
from lab.model.dtypes import dtype_from_name, is_float
from lab.model.plan import Arguments, ReplacedLaunch
from lab.model.program import Parameter, View
from lab.ptx.memory import WRITTEN
from lab.support.cache import digest
from lab.warp_adapter.array_layout import (
    ArrayArgument,
    array_arguments,
    attached_gradients,
    contiguous_strides,
    possible_pointers,
)
from lab.warp_adapter.kernel_launch import KernelLaunch


class ArgumentMemory:
    """The memory behind the arrays and the objects among a launch's arguments, as storages that do not overlap.

    Arguments that overlap become views of one storage, so that they still alias when the launch is replayed.
    """

    def __init__(self, device: Device, allocations: Allocations, launch: KernelLaunch) -> None:
        self.launch = launch
        self.views: dict[str, View] = {}  # For each array, by its path, where it lies in a storage.
        self.storages: dict[str, View] = {}  # The shape and type of each storage, by its name.
        self.addresses: dict[str, int] = {}  # By storage name.
        linked = LinkedMemory(device, allocations, launch)
        for group in _overlapping_groups([*array_arguments(launch), *linked.arrays]):
            self._add_storage(group)
        self.sizes = {name: storage.nbytes for name, storage in self.storages.items()}
        self.pointers = self._locate(linked.pointers)  # Those that lie in each storage, by its name.
        self.linked_allocations = {allocations.containing(array.address) for array in linked.arrays}

    def _locate(self, targets: Mapping[int, ArrayArgument]) -> dict[str, tuple[Pointer, ...]]:
        """Return pointers in terms of storages, given their targets by their addresses."""
        starts = sorted((address, name) for name, address in self.addresses.items() if targets and self.sizes[name])
        pointers = defaultdict(list)
        for address, target in targets.items():
            start, name = starts[bisect.bisect_right(starts, address, key=operator.itemgetter(0)) - 1]
            view = self.views[target.path]
            pointers[name].append((address - start, view.storage, view.offset))
        return {name: tuple(each) for name, each in pointers.items()}

    def _add_storage(self, group: list[ArrayArgument]) -> None:
        """Add the storage for a group of arrays. It is one of them if that covers the rest, and otherwise is flat."""
        start = min(array.span[0] for array in group)
        end = max(array.span[1] for array in group)
        covering = (
            array for array in group if 0 in array.shape or (array.span == (start, end) and array.is_contiguous)
        )
        whole = next(covering, None)
        if whole is None:
            dtype = group[0].dtype if len({array.dtype for array in group}) == 1 else "|u1"
            item_bytes = dtype_from_name(dtype).itemsize
            length = math.ceil((end - start) / item_bytes)
            whole = ArrayArgument(f"{attribute_name(group[0].path)}_memory", start, dtype, (length,), (item_bytes,))
        name = attribute_name(whole.path)
        self.storages[name] = View(name, 0, whole.shape, contiguous_strides(whole.shape, whole.dtype), whole.dtype)
        self.addresses[name] = whole.address
        for array in group:
            self.views[array.path] = View(name, array.address - whole.address, array.shape, array.strides, array.dtype)

    def read(self, device: Device) -> dict[str, np.ndarray]:
        """Return a copy of each storage's current contents."""
        return {
            name: device.read(self.addresses[name], view.nbytes).view(dtype_from_name(view.dtype)).reshape(view.shape)
            for name, view in self.storages.items()
        }

    def write(self, device: Device, contents: Mapping[str, np.ndarray]) -> None:
        """Put back contents that `read` returned."""
        for name, array in contents.items():
            device.write(self.addresses[name], array)

    def restore_pointers(self, device: Device) -> None:
        """Put back the program's own addresses where a simulated device has filled in its own."""
        for name, pointers in self.pointers.items():
            contents = device.read(self.addresses[name], self.sizes[name]).tobytes()
            restored = Parameter(contents, pointers=pointers).bound(self.addresses)
            device.write(self.addresses[name], np.frombuffer(restored, np.uint8))

    def snapshot(self, device: Device, launch_number: int) -> Snapshot:
        """Return a snapshot of the launch before it has run."""
        launch = self.launch
        snapshot = Snapshot(
            launch_number, launch.dim, launch.max_blocks, launch.arguments, self.views, self.read(device)
        )
        snapshot.block, snapshot.shared_bytes = launch.block, launch.shared_bytes
        snapshot.pointers = self.pointers
        return snapshot


def _overlapping_groups(arrays: list[ArrayArgument]) -> list[list[ArrayArgument]]:
    """Group the arrays whose address ranges overlap. The groups, and the arrays in each, keep the arguments' order."""
    groups: list[list[ArrayArgument]] = []
    end = 0
    for array in sorted((array for array in arrays if 0 not in array.shape), key=lambda array: array.span):
        if not groups or array.span[0] >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, array.span[1])
    groups += [[array] for array in arrays if 0 in array.shape]
    positions = {array.path: position for position, array in enumerate(arrays)}

    def position_of(array: ArrayArgument) -> int:
        return positions[array.path]

    return sorted((sorted(group, key=position_of) for group in groups), key=lambda group: position_of(group[0]))


def unsupported_argument(device: Device, launch: KernelLaunch, allocations: Allocations) -> str:
    """Return why a snapshot would miss memory that the launch uses, or an empty string if it would miss none."""
    if launch.hidden_array:
        return f"its buffers cannot be told from its parameters, among them '{launch.hidden_array}'"
    if launch.is_cooperative:
        return "its launch is cooperative, and a variant's `Launch` is not"
    if any(field.is_for_records for field in launch.kernel.fields):
        return "it is in Warp's deterministic mode, where native routines finish its work"
    for field, data in zip(launch.kernel.fields, launch.arguments, strict=True):
        leaves = {path: leaf for path, _, leaf in field.leaves()}
        if opaque := [path for path, leaf in leaves.items() if not leaf.dtype]:
            return f"its argument '{opaque[0]}' is neither a plain array nor a value"
        for path, _, value in possible_pointers(field, data):
            is_value = path in leaves and not leaves[path].ndim
            is_object = is_value and is_id(leaves[path]) and value in allocations.objects.by_id
            if is_value and not is_object and allocations.containing(value):
                return f"its argument '{path}' is a raw pointer"
    for gradient in attached_gradients(launch):
        if not gradient.has_adjoint:
            return f"the gradient of '{gradient.path}' is not among its adjoint arguments"
    return _changed_variable(device, launch, allocations)


def unsupported_access(
    device: Device, allocations: Allocations, memory: ArgumentMemory, snapshot: Snapshot, indirect: Sequence[Allocation]
) -> str:
    """Return why a launch that has run cannot be repeated from its snapshot, or an empty string if it can.

    `indirect` has the allocations that it accessed although no argument points into them.
    """
    if any(each.initial is None and each not in memory.linked_allocations for each in indirect):
        return "it follows a pointer that is stored in memory, so its buffers cannot be told from its arguments"
    now = ArgumentMemory(device, allocations, memory.launch)
    if name := next((name for name in snapshot.after if name in memory.pointers or name in now.pointers), ""):
        return f"it writes '{name}', which holds IDs or pointers that would differ in another run"
    return _changed_variable(device, memory.launch, allocations)


def _changed_variable(device: Device, launch: KernelLaunch, allocations: Allocations) -> str:
    """Return a clause that names a variable of the launch's module that has lost its initial value, if one has."""
    for variable in map(allocations.containing, launch.variables.values()):
        if variable and device.read(variable.address, variable.size).tobytes() != variable.initial:
            return f"it uses the variable '{variable.name}', which the program changes and which is no argument"
    return ""


def have_same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two contiguous arrays are equal bit for bit. Unlike `==`, this holds NaN equal to itself."""
    return np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))


def record_changes(snapshot: Snapshot, contents: Mapping[str, np.ndarray]) -> None:
    """Store in a snapshot those of the `contents` after the launch that differ from before it."""
    snapshot.after = {
        name: array for name, array in contents.items() if not have_same_bytes(array, snapshot.before[name])
    }


def record_byte_uses(snapshot: Snapshot, uses: Mapping[str, np.ndarray]) -> None:
    """Store in a snapshot which elements the launch writes, given the flags from `Device.trace_byte_uses`.

    An element that is overwritten without being read is poisoned in `snapshot.before`.
    It may hold the right answer from an earlier launch, with which a variant that does nothing would pass.
    """
    for name, flags in uses.items():
        before = snapshot.before[name]
        if not np.bitwise_or.reduce(flags) & WRITTEN:
            continue
        # The flags of an element's bytes are compared as whole words, which is many times faster.
        word_bytes = math.gcd(before.itemsize, 8)
        words = flags.view(f"u{word_bytes}").reshape(*before.shape, -1)
        written_word = int.from_bytes(bytes([WRITTEN]) * word_bytes)
        snapshot.written[name] = (words & written_word).any(axis=-1)
        is_only_written = (words == written_word).all(axis=-1)
        answers = snapshot.after.setdefault(name, before)[is_only_written]
        # The poison differs from the answer: NaN for a number, 1 for NaN, and the complement for an integer.
        poison = np.where(answers == answers, np.nan, 1) if is_float(before.dtype) else ~answers
        snapshot.before[name] = before.copy()
        snapshot.before[name][is_only_written] = poison


def attribute_name(path: str) -> str:
    """Return the attribute of `a` by which a variant gets an argument. A name that is taken gets an underscore."""
    is_taken = (
        hasattr(Arguments, path)
        or keyword.iskeyword(path)
        or path in ("launch_dim", "launch_block", "launch_shared_bytes", "snapshot", "stored_pointers")
    )
    return f"{path}_" if is_taken else path.replace(".", "_")


def describe_launch(kernel: SavedKernel, dim: tuple[int, ...], arrays: Iterable[ArrayArgument]) -> ReplacedLaunch:
    """Return what a variant may know of a launch besides its arguments."""
    irregular = tuple(
        array.path for array in arrays if 0 not in array.shape and (array.address % 16 or not array.is_contiguous)
    )
    return ReplacedLaunch(kernel_stem(kernel.name), dim, kernel.constants, digest(kernel.source)[:8], irregular)


def saved_inputs(kernel: SavedKernel, snapshot: Snapshot) -> dict[str, Any]:
    """Return the inputs of a family for a saved launch. Each of its storages gets an allocation of its own."""
    arrays = (
        ArrayArgument(path, view.offset, view.dtype, view.shape, view.strides) for path, view in snapshot.views.items()
    )
    return family_inputs(kernel.fields, snapshot, [describe_launch(kernel, snapshot.dim, arrays)])


def family_inputs(fields: Sequence[Field], snapshot: Snapshot, launches: Sequence[ReplacedLaunch]) -> dict[str, Any]:
    """Return a launch's arguments and memory in the form that a family's `make` returns."""

    def decode(field: Field, enclosing: bytes, prefix: str) -> Any:
        """Return a struct as a dict, an array or an ID as a view of a storage, and a value as a number or a tuple."""
        path = prefix + field.name
        data = enclosing[field.offset : field.offset + field.size]
        if field.fields:
            return {child.name: decode(child, data, f"{path}.") for child in field.fields}
        if field.ndim or path in snapshot.views:
            return snapshot.views.get(path)
        if field.element and snapshot.block:  # A C++ kernel takes a vector, or a struct without pointers, as its bytes.
            return np.void(data)
        numbers = np.frombuffer(data, dtype_from_name(field.dtype)).tolist()
        return tuple(numbers) if field.element else numbers[0]

    arguments = zip(fields, snapshot.arguments, strict=True)
    values = {attribute_name(field.name): decode(field, data, "") for field, data in arguments}
    if snapshot.block:
        values |= {"launch_block": snapshot.block, "launch_shared_bytes": snapshot.shared_bytes}
    values["replaced_launches"] = {launch.kernel: launch for launch in launches}
    if snapshot.pointers:
        values["stored_pointers"] = StoredPointers(snapshot.pointers)
    return values | snapshot.before | {"launch_dim": snapshot.dim, "snapshot": snapshot}
