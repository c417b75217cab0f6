"""Loads the API into a Python program, under the names of NVIDIA's libraries."""

import _thread
import ctypes
import functools
import os
import re
from typing import Any, cast

from kernel_lab_client.connection import Connection
from kernel_lab_client.cuda_api import codes
from kernel_lab_client.cuda_api.api import Api
from kernel_lab_client.cuda_api.elf import JUMP_BYTES, shared_library
from kernel_lab_client.cuda_api.functions import DRIVER, RUNTIMES, Export, exports, soname
from kernel_lab_client.cuda_api.process import MAX_ARGUMENTS, OwnProcess, address_of, function_type
from kernel_lab_client.protocol import Program

# Libraries go on calling these while Python shuts down, and nothing is lost if they then do nothing.
_CLEANUP = re.compile(r"Free|Destroy|Unload|Release|Unregister|Synchronize|Ctx(Push|Pop|Set)Current|SetDevice")
_MFD_CLOEXEC = 1
_CONSTANTS = {"kernel_lab_succeed": codes.SUCCESS, "kernel_lab_fail": codes.DEINITIALIZED}


class Cuda:
    """The API in this process. Its `api` has the lists to which a library's hook adds."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        program = cast(Program, connection)
        self.api = Api(connection.lab, connection.settings, OwnProcess(), program, self._address_of_export)
        self._libraries: dict[int, Any] = {}  # A library's functions all lie in the first file that was loaded for it.
        self._loaded_names: set[str] = set()
        self._jumps: list[tuple[Export, ctypes.c_uint64]] = []  # Where each function keeps its target.
        self._callbacks: dict[Export, Any] = {}
        connection.at_finish.append(self._disconnect)

    def load_driver(self) -> None:
        """Take the place of libcuda for every library that has not loaded it yet."""
        if self._is_loaded(soname(DRIVER)) and soname(DRIVER) not in self._loaded_names:
            advice = "Import the GPU libraries before anything else uses CUDA."
            self.api.report(f"NVIDIA's driver was loaded before `capture` could take its place. {advice}", True)
        self._load(DRIVER, soname(DRIVER))
        self._load(DRIVER, "libcuda.so")

    def load_runtime(self) -> None:
        """Take the place of libcudart for every library that has not loaded it yet."""
        for release in RUNTIMES:
            self._load(release, soname(release))

    def path_of(self, library: int = DRIVER) -> str:
        """Return a path by which the driver or a runtime can be opened, even if NVIDIA's is loaded too."""
        if library not in self._libraries:
            self._load(library, f"kernel_lab_{soname(library)}")
        return self._libraries[library]._name

    def address_of(self, name: str, library: int = DRIVER) -> int:
        """Return the address of a function of the driver or of a runtime. One that is missing fails by its name."""
        export = Export(name, library)
        self.path_of(library)
        return self._address_of_export(export) or address_of(self._callback(export))

    def library_file(self, library: int = DRIVER, name: str = "") -> bytes:
        """Return a library's file. One that a program is linked against is replaced by that which is loaded here."""
        names = [export.name for export in exports(self.api.headers, library)]
        return shared_library(name or soname(library), names, _CONSTANTS, is_versioned=library != DRIVER)

    def _address_of_export(self, export: Export) -> int:
        function = getattr(self._libraries.get(export.library), export.name, None)
        return address_of(function) if function else 0

    def _is_loaded(self, name: str) -> bool:
        try:
            ctypes.CDLL(name, os.RTLD_NOLOAD)
        except OSError:
            return False
        return True

    def _load(self, library: int, name: str) -> None:
        """Load a library from memory. The dynamic loader then finds it by its soname, without looking for a file."""
        if name in self._loaded_names:
            return
        self._loaded_names.add(name)
        # Conda's Python lacks `os.memfd_create`. The file stays open, as the loader tells libraries apart by path.
        descriptor = ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC)
        os.write(descriptor, self.library_file(library, name))
        loaded = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        self._libraries.setdefault(library, loaded)
        for export in exports(self.api.headers, library):
            jump = ctypes.c_uint64.from_address(address_of(loaded[export.name]) + JUMP_BYTES)
            jump.value = address_of(self._callback(export))
            self._jumps.append((export, jump))

    def _callback(self, export: Export) -> Any:
        if export not in self._callbacks:
            self._callbacks[export] = function_type(MAX_ARGUMENTS)(functools.partial(self._call, export))
        return self._callbacks[export]

    def _call(self, export: Export, *words: int) -> int:
        try:
            with self.connection.channel.lock:
                return self.api.dispatch(export, words)
        except KeyboardInterrupt:  # It cannot pass through the caller's C code, so it is raised again afterwards.
            _thread.interrupt_main()
            return codes.DEINITIALIZED

    def _disconnect(self) -> None:
        """Let every function return at once, without Python, which may be gone when it is called."""
        library = next(iter(self._libraries.values()), None)
        for export, jump in self._jumps:
            assert library
            jump.value = address_of(
                library.kernel_lab_succeed if _CLEANUP.search(export.name) else library.kernel_lab_fail
            )


api_for = functools.cache(Cuda)
"""Returns the one API of this process. The capture's device must be a GPU, simulated or real."""


@functools.cache
def install_cuda(connection: Connection) -> Cuda:
    """Load the driver into this process in place of NVIDIA's, unless it is loaded."""
    cuda = api_for(connection)
    if not cuda.api.is_simulated:
        connection.real_gpu.driver_path = connection.lab.real_driver_path()
    cuda.load_driver()
    return cuda
