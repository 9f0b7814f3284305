"""Checks that imports point one way. It reads Cython too, which import linters do not."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A package may import from itself and from the lines below its own.
LAYERS = """
__main__
_cli
compat testing
__init__
keras
tf torch jax
_frameworks _derivatives
_api
_runtime _launch
_bootstrap _calls
_core
_engine
_diagnostics _cuda
_arrays
_transport _algorithms
_settings
_errors _names
_native
"""
DEPTHS = {name: depth for depth, line in enumerate(LAYERS.split("\n")) for name in line.split()}
# Each pattern may stand only in the modules that begin with one of the names beside it.
CONFINED = {
    # A public signature may name mpi4py's communicator type.
    r"(from|import) mpi4py(?!\.MPI import Intracomm)|tntcomm\._transport(\.| import )mpi": (
        "_bootstrap _launch.launcher _transport.mpi _cli"
    ),
    # Frameworks register with the core, which names none. Only PyTorch can reach torchrun's store.
    r"\b(tensorflow|keras|torch|jax|tf\.function)\b": (
        "tntcomm _frameworks tf torch jax keras compat _cli _bootstrap.stores"
    ),
    # Others use the engine's structs through its functions.
    r"(\.(operation|queue|p2p|model)|(?<![\w./])(operation|queue|p2p))\.(?!py|px|h\b)[a-z]": (
        "_engine keras compat"
    ),
}
STATEMENT = re.compile(r"^ *from (tntcomm\S*) c?import (\([^)]*\)|.*)", re.MULTILINE)
# A plain import, or a module's name in a string, as `import_module` and `python -m` take it.
WHOLE_NAME = re.compile(
    r'^ *c?import (tntcomm[\w.]*)|(?<!__module__ = )"(tntcomm(?:\.\w+)+)"', re.MULTILINE
)


def read_modules(package: Path) -> dict[str, str]:
    """Return each module's source, with that of its other files."""
    sources: dict[str, str] = {}
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".pyi", ".pyx", ".pxd", ".pxi"):
            name = ".".join(["tntcomm", *path.relative_to(package).with_suffix("").parts])
            name = name.removesuffix(".__init__")
            sources[name] = sources.get(name, "") + path.read_text()
    return sources


def imported(module: str, sources: dict[str, str]) -> set[str]:
    source = sources[module]
    found = {plain or quoted for plain, quoted in WHOLE_NAME.findall(source)}
    for origin, names in STATEMENT.findall(source):
        for name in re.findall(r"(?<! as )\b(?!as )\w+", re.sub("#.*", "", names)):
            found.add(f"{origin}.{name}" if f"{origin}.{name}" in sources else origin)
    return found & sources.keys() - {module}


def layer_of(module: str) -> str:
    return f"{module}.__init__".split(".")[1]


def violations(package: Path) -> Iterator[str]:
    sources = read_modules(package)
    graph = {module: imported(module, sources) for module in sources}
    for module, others in graph.items():
        own = layer_of(module)
        if own not in DEPTHS:
            yield f"{module}: give {own} a place in LAYERS"
            continue
        for other in sorted(others):
            if layer_of(other) != own and DEPTHS.get(layer_of(other), -1) <= DEPTHS[own]:
                yield f"{module} may not import {other}"
        for pattern, homes in CONFINED.items():
            found = re.search(pattern, sources[module])
            if found and not module.removeprefix("tntcomm.").startswith(tuple(homes.split())):
                yield f"{module} may not have `{found[0]}`: see CONFINED"
        graph[module] = {other for other in others if layer_of(other) == own}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these import one another: {', '.join(sorted(set(error.args[1])))}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or None)
