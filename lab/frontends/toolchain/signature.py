"""The C++ types of a kernel's parameters, which PTX does not keep. The compiler is asked to write them down."""

import re

_TYPES = {
    "float": "float32",
    "double": "float64",
    "__half": "float16",
    "bool": "bool",
    "char": "int8",
    "signed char": "int8",
    "unsigned char": "uint8",
    "short": "int16",
    "unsigned short": "uint16",
    "int": "int32",
    "unsigned": "uint32",
    "long": "int64",
    "unsigned long": "uint64",
    "long long": "int64",
    "unsigned long long": "uint64",
    "__nv_bfloat16": "bfloat16",
}
NAMING = "kernel_lab_naming"  # The file in which compilers report a name that is not one kernel's.
_POINTER = 64
_TABLE = "kernel_lab_signature"


def with_signature(source: str, entry: str) -> str:
    """The source, and after it a table with a number for the type of each of `entry`'s parameters."""
    numbers = "\n".join(
        f"template <> struct number<{name}> {{ static const int is = {n}; }};" for n, name in enumerate(_TYPES, 1)
    )
    templates = f"""struct __half;
struct __nv_bfloat16;
namespace kernel_lab {{
template <class T> struct number {{ static const int is = 0; }};
template <class T> struct number<const T> : number<T> {{}};
template <class T> struct number<T*> {{ static const int is = {_POINTER} | number<T>::is; }};
{numbers}
template <class F> struct table;
template <class... A>
struct table<void (*)(A...)> {{ unsigned char of[sizeof...(A) + 1] = {{number<A>::is..., 255}}; }};
template <class... A> __device__ table<void (*)(A...)> kernel_lab_table(void (*)(A...));
}}"""
    # The source's macros must not reach the templates, but `entry` may need them.
    words = sorted(set(re.findall(r"\b[A-Za-z]\w*", templates)))
    hide = "".join(f'#pragma push_macro("{word}")\n#undef {word}\n' for word in words)
    restore = "".join(f'#pragma pop_macro("{word}")\n' for word in words)
    table = f'extern "C" {{ __device__ decltype(kernel_lab::kernel_lab_table(&{entry})) {_TABLE} = {{}}; }}'
    return f'{source}\n\n{hide}{templates}\n{restore}#line 1 "{NAMING}"\n{table}\n'


def split_signature(ptx: str) -> tuple[str, list[str]]:
    """The PTX without that table, and the types: a NumPy name or nothing, then `*` for a pointer."""
    found = re.search(rf"^.*\b{_TABLE}\[\d+\] = \{{(.*)\}};\n", ptx, re.MULTILINE)
    if found is None:
        return ptx, []
    names = ["", *_TYPES.values()]
    numbers = [int(number) for number in found[1].split(",")[:-1]]
    return ptx.replace(found[0], ""), [names[n % _POINTER] + ("*" if n >= _POINTER else "") for n in numbers]
