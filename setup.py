"""Compiles the listed modules with Cython's pure Python mode, unless TICKWHEEL_NO_COMPILE=1.

A module takes its C types from the `.pxd` file beside it, if it has one.
"""

import os
import shlex
import sys
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# These call each other through C declarations, so they are compiled together or not at all.
LINKED_MODULES = [
    "_core.callables",
    "_core.driver",
    "_core.heap",
    "_core.histogram",
    "_core.key_index",
    "_core.scheduler_base",
    "_core.shard",
    "_core.sorted_batch",
    "_core.timer",
    "_core.timer_queue",
    "_core.timing_wheel",
    "_core.wakeup",
    "aio._handles",
    "aio._running_loop",
    "aio._sleep_future",
    "aio._timeout",
]
# Each of these is listed because `python -m benchmarks.compilation` shows a gain for it. The in-process ones have no C
# types, because their sums of times can exceed 64 bits.
INDEPENDENT_MODULES = [
    "_core.schedule_state",
    "_time.cron",
    "_time.durations",
    "_time.recurrence",
    "durable._backend.leases",
    "durable._receipt",
    "durable._requests",
    "durable._serialization",
    "durable._stores.redis.commands",
    "durable._stores.redis.schema",
    "durable._validation",
]
# These are compiled because no signal handler runs between compiled statements, so a KeyboardInterrupt cannot leave
# their locks held. The fork handlers in `database` need that everywhere. The others need it on Python 3.14, where
# a signal handler can raise after `with lock:` has acquired the lock but before it has arranged the release.
SIGNAL_SAFE_MODULES = ["durable._stores.sqlite.database"]
if sys.version_info[:2] == (3, 14):
    SIGNAL_SAFE_MODULES += [
        "durable._backend.connection_pool",
        "durable._backend.due_cache",
        "durable._backend.due_notifier",
        "durable._backend.group_commit",
        "durable._stores.sqlite.locks",
    ]

CYTHON_DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # annotations are for type checkers; C types are in the .pxd files
    "infer_types": True,
    "binding": False,
    "auto_pickle": False,
    "freethreading_compatible": True,
}
UNIX_COMPILER_FLAGS = [
    "-O3",
    "-fwrapv",
    "-Wno-array-bounds",
    "-g0",
    "-DNDEBUG",
    "--param=max-inline-insns-single=400",
    "--param=inline-unit-growth=200",
]


class CythonBuildExt(build_ext):
    user_options = [*build_ext.user_options, ("linked-only", None, "compile only LINKED_MODULES")]  # noqa: RUF012
    boolean_options = (*build_ext.boolean_options, "linked-only")
    linked_only = False

    def run(self):
        from Cython.Build import cythonize

        if self.linked_only:
            self.extensions = self.extensions[: len(LINKED_MODULES)]
        if self.inplace:
            # Python prefers an extension to the source beside it, so none may remain from a different build.
            for path in Path("src").rglob("*" + sysconfig.get_config_var("EXT_SUFFIX")):
                path.unlink()
        self.parallel = os.cpu_count()
        try:
            translated_extensions = cythonize(
                self.extensions,
                build_dir="build/c",
                quiet=True,
                nthreads=self.parallel,
                include_path=["src"],
                compiler_directives=CYTHON_DIRECTIVES,
            )
            for extension, translated in zip(self.extensions, translated_extensions, strict=True):
                extension.sources = translated.sources
            super().run()
        except Exception as error:
            raise CompileError(
                f"tickwheel could not be compiled: {error}\nInstall a C compiler and Python's headers, "
                "or set TICKWHEEL_NO_COMPILE=1 to install the same code uncompiled, which is slower."
            ) from error


def create_extensions():
    if os.environ.get("TICKWHEEL_NO_COMPILE") == "1":
        return []
    # CFLAGS goes last, so that it can override the optimization level.
    flags = [] if sys.platform == "win32" else [*UNIX_COMPILER_FLAGS, *shlex.split(os.environ.get("CFLAGS", ""))]
    return [
        Extension(f"tickwheel.{name}", [f"src/tickwheel/{name.replace('.', '/')}.py"], extra_compile_args=flags)
        for name in LINKED_MODULES + INDEPENDENT_MODULES + SIGNAL_SAFE_MODULES
    ]


if __name__ == "__main__":  # Cython's worker processes import this file
    extensions = create_extensions()
    # setuptools compares only timestamps, so each configuration needs its own directory.
    flags_hash = zlib.crc32(os.environ.get("CFLAGS", "").encode())
    build_directory = f"build/compiled-{flags_hash:x}" if extensions else "build/uncompiled"
    setup(
        ext_modules=extensions,
        cmdclass={"build_ext": CythonBuildExt},
        options={"build": {"build_base": build_directory}},
    )
