"""Side effects and dependencies of importing the package."""

from tests.support.subprocesses import assert_script_succeeds, run_python_source


def test_import_starts_no_thread_opens_no_descriptor_and_loads_no_other_package():
    assert_script_succeeds("""
        import os, sys, threading
        initial_modules = set(sys.modules)
        initial_descriptors = os.listdir("/proc/self/fd")
        import tickwheel
        packages = {name.partition(".")[0] for name in set(sys.modules) - initial_modules}
        third_party = {name for name in packages - sys.stdlib_module_names if not name.startswith(("_", "cython"))}
        assert third_party == {"tickwheel"}, third_party
        assert "asyncio" not in packages
        assert threading.active_count() == 1
        assert os.listdir("/proc/self/fd") == initial_descriptors
    """)


def test_missing_extra_error_shows_the_install_command():
    process = run_python_source("import sys; sys.modules['prometheus_client'] = None; import tickwheel.prometheus")
    assert "pip install 'tickwheel[prometheus]'" in process.stderr
