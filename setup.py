"""Builds the C library and the Cython extensions. The metadata is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Path("tntcomm/_native")
NATIVE_HEADERS = sorted(map(str, NATIVE.glob("*.h")))
EXTENSION_FLAGS = ["-O2", "-g0", "-fno-plt", "-fvisibility=hidden"]
JOBS = min(len(os.sched_getaffinity(0)), 8)

# A shared library, so that the extensions have one copy of its code and state between them.
LIBRARY = Extension(
    "tntcomm._native.libtntcomm",
    sorted(map(str, NATIVE.glob("*.c"))),
    # A fused multiply-add rounds differently, and only some processors have one.
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-semantic-interposition",
    ],
    depends=NATIVE_HEADERS,
)


class BuildExtensions(build_ext):
    def build_extensions(self) -> None:
        library = Path(self.get_ext_fullpath(LIBRARY.name))
        LIBRARY.extra_link_args = [f"-Wl,-Bsymbolic,-soname,{library.name}"]
        self.check_extensions_list(self.extensions)
        others = [each for each in self.extensions if each is not LIBRARY]
        others.sort(key=lambda each: -Path(each.sources[0]).stat().st_size)  # so none ends late
        for each in others:
            folder = os.path.relpath(library.parent, Path(self.get_ext_fullpath(each.name)).parent)
            each.extra_link_args = [f"-Wl,--as-needed,-rpath,$ORIGIN/{folder}", str(library)]
        with ThreadPoolExecutor(JOBS) as pool:
            self._build_library(pool)
            list(pool.map(self.build_extension, others))

    def _build_library(self, pool: ThreadPoolExecutor) -> None:
        """setuptools would compile its files one after another."""
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: object) -> list[str]:
            return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        self.build_extension(LIBRARY)
        self.compiler.compile = compile_in_turn


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[str(NATIVE), "cuda", np.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_22_API_VERSION"),
            ("CYTHON_CLINE_IN_TRACEBACK", "0"),
        ],
        libraries=["dl", "pthread"],
        extra_compile_args=EXTENSION_FLAGS,
        depends=[*NATIVE_HEADERS, "cuda/arguments.h"],
    )


def binding(folder: Path) -> Extension:
    """It is loaded with ctypes, not imported, and meets its framework only at run time."""
    return Extension(
        f"tntcomm.{folder.name}._ops_library",
        sorted(map(str, folder.glob("*.c"))),
        include_dirs=[str(NATIVE)],
        libraries=["dl", "pthread"],
        extra_compile_args=["-std=c11", *EXTENSION_FLAGS],
        depends=[*NATIVE_HEADERS, *map(str, folder.glob("*.h"))],
    )


def cython_extensions() -> list[Extension]:
    return cythonize(
        [extension(source) for source in sorted(Path("tntcomm").rglob("*.pyx"))],
        # The C code suits only the NumPy that it was made with, and pip may build with another.
        build_dir=f"build/cython/numpy-{np.__version__}",
        compiler_directives={
            "language_level": 3,
            "cdivision": True,
            "auto_pickle": False,
            # TensorFlow's AutoGraph leaves built-in methods alone.
            "binding": False,
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
        nthreads=JOBS,
        quiet=True,
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        ext_modules=[LIBRARY, *map(binding, Path("bindings").iterdir()), *cython_extensions()],
        cmdclass={"build_ext": BuildExtensions},
    )
