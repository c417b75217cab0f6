"""Describes the arrays of MuJoCo Warp's model, which may differ between worlds, to a C++ kernel."""

from collections.abc import Mapping

from lab import Buffer


def field_macros(fields: Mapping[str, Buffer]) -> dict[str, int]:
    """Return the macros for each `MODEL_FIELD` of model_field.h, given the arrays by the names of the parameters."""
    macros = {}
    for name, array in fields.items():
        macros[f"{name}_COPIES"] = array.shape[0]
        macros[f"{name}_LENGTH"] = array.shape[1] if array.ndim > 1 else 1
    return macros
