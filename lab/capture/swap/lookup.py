"""Finds the replacements that the values of `--swap` name."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from lab.capture.task import Replacement, kernel_stem
from lab.errors import UsageError, unknown
from lab.model.family import Family, variants_of
from lab.runner import catalog


def find_replacements(swap: str) -> list[Replacement]:
    """Return the replacement that `SOURCE:VARIANT` names, or for a bare `SOURCE` all those that it lists."""
    if origin := _origin_of(swap):
        set_name = Path(origin).stem
        return [_replacement(origin, family, variant, set_name) for family, variant in catalog.swaps_in(origin)]
    source, _, variant = swap.rpartition(":")
    if not (origin := _origin_of(source)):
        raise UsageError(
            f"--swap takes FILE.py:VARIANT, FAMILY:VARIANT with a built-in family, or a set of replacements such as "
            f"{' or '.join(catalog.builtin_swap_sets())}, not '{swap}'."
        )
    families = catalog.families_in(origin).values()
    family = next((family for family in families if variant in variants_of(family)), None)
    if family is None:
        raise UsageError(unknown("variant", variant, [name for family in families for name in variants_of(family)]))
    return [_replacement(origin, family, variant)]


def _origin_of(source: str) -> str:
    """Return the origin of a built-in name or of a file, or an empty string if `source` is neither."""
    if catalog.is_builtin(source.lower()):
        return source.lower()
    return str(Path(source).resolve()) if Path(source).is_file() else ""


def _replacement(origin: str, family: Family, variant: str, set_name: str = "") -> Replacement:
    if not family.replaces:
        raise UsageError(f"Family '{family.name}' has no `replaces=`, which names the kernel to swap. Add it.")
    kernels = (family.replaces,) if isinstance(family.replaces, str) else tuple(family.replaces)
    if len({*map(kernel_stem, kernels)}) < len(kernels):
        raise UsageError(f"`replaces` of family '{family.name}' names a kernel twice. Each can be in a chain once.")
    return Replacement(origin, family.name, variant, kernels, float(family.tolerance), set_name)


def validate_distinct(replacements: Sequence[Replacement]) -> None:
    """Raise if two replacements are for the same kernel."""
    for first, second in itertools.permutations(replacements, 2):
        for kernel in first.kernels:
            if second.position_of(kernel.removesuffix(".*")) is not None:
                raise UsageError(
                    f"Two of the variants in --swap replace the same kernel, '{kernel_stem(kernel)}': "
                    f"'{first.variant}' and '{second.variant}'. Capture with one at a time."
                )
