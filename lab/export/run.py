"""The work of the `export` command."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lab.errors import UsageError
from lab.export.functions import export_function
from lab.export.module import Contents, is_exported_module, module_source
from lab.export.replacements import add_replacements
from lab.model.run_options import RunOptions
from lab.runner.listener import Listener
from lab.support import environment
from lab.support.cache import write_atomically


def export(options: RunOptions, archs: Sequence[int], tuned: Path | None, out: Path, listener: Listener) -> Contents:
    """Write a module of the targets, which are result folders and variants. Raise `Fault` if one has not passed."""
    _validate_out(out)
    folders = [Path(target) for target in dict.fromkeys(options.targets) if Path(target).is_dir()]
    variants = [target for target in dict.fromkeys(options.targets) if not Path(target).is_dir()]
    if not variants and (options.axes or options.multiprocessors or archs or tuned):
        raise UsageError(
            "--set, --arch, --multiprocessors and --tuned are for FILE.py:VARIANT. A folder is exported as it was "
            "captured. For another size or GPU, run `capture --swap` again, and name both folders."
        )
    contents = Contents()
    for folder in folders:
        add_replacements(contents, folder, listener)
    for target in variants:
        source, _, variant = target.rpartition(":")
        if not (source and variant):
            raise UsageError(f"'{target}' is neither a result folder, nor FILE.py:VARIANT or FAMILY:VARIANT.")
        own_options = replace(options, targets=[source], variants=[variant])
        contents.functions.append(export_function(own_options, archs, tuned, listener))
    for name, count in Counter(function.name for function in contents.functions).items():
        if count > 1:
            raise UsageError(f"Two variants would both be the function '{name}'. Export them to two modules.")
    source = module_source(contents, environment.describe().get("kernel-lab", "(not installed)"))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, source.encode())
    return contents


def _validate_out(out: Path) -> None:
    if out.suffix != ".py" or not out.stem.isidentifier():
        raise UsageError(f"--out must name a module that Python can import, such as fast_kernels.py, not {out}.")
    if out.exists() and not is_exported_module(out):
        raise UsageError(f"{out} exists, and `export` did not write it. Choose another --out.")
