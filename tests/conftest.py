"""A test that takes `group` runs on every rank of a group of two, or of each size that `ranks(1, 3)` marks.
One that takes `backend` or `protocol` runs with each.

The size "all" is every rank that there is: those of the local pool, or all that mpirun launched.
"""

import inspect
import os

import pytest
from harness.ranks import LocalRanks

from ubep.backends import _registry
from ubep.scheduler._plan import PROTOCOLS

BACKENDS = ["cpu", "ascend-sim", "simt-sim"]


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the suite on this back end only")
    parser.addoption("--ranks-per-fabric", type=int, help="run the suite on groups that span several fabrics")
    parser.addoption("--route", help="with --ranks-per-fabric, the route between them")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run on every rank of a group of each size")
    config.addinivalue_line("markers", "launches: about single launches, which calls between fabrics are not")
    if size := config.getoption("ranks_per_fabric"):
        os.environ["UBEP_TEST_RANKS_PER_FABRIC"] = str(size)
        os.environ["UBEP_TEST_ROUTE"] = config.getoption("route") or ""


def pytest_collection_modifyitems(config, items):
    def cannot_run(item):
        if "npu_backend" in item.fixturenames:
            return "ascend" not in device_backends(config)
        return item.get_closest_marker("launches") and (
            config.getoption("ranks_per_fabric") or item.callspec.params["backend"] == "collective"
        )

    def is_repeat(item):
        """`collective` has no protocol, mapper or workers."""
        given = getattr(getattr(item, "callspec", None), "params", {})
        if given.get("backend") != "collective":
            return False
        rest = {name: value for name, value in given.items() if name not in ("protocol", "mapper", "workers")}
        return firsts.setdefault((item.function, repr(rest)), item) is not item

    firsts = {}
    dropped = [item for item in items if cannot_run(item) or is_repeat(item)]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


def device_backends(config):
    """The chosen back ends whose calls are queued on a device."""
    chosen = config.getoption("backend") or []
    return [name for name, each in _registry.BACKENDS.items() if name in chosen and each.runtime]


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "test_graphs.py" and not device_backends(config) else None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", metafunc.config.getoption("backend") or BACKENDS)
    if "device_backend" in metafunc.fixturenames:
        metafunc.parametrize("device_backend", device_backends(metafunc.config))
    if "npu_backend" in metafunc.fixturenames:
        metafunc.parametrize("npu_backend", ["ascend"])
    given = str([marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")])
    if "protocol" in metafunc.fixturenames and "protocol" not in given:
        metafunc.parametrize("protocol", PROTOCOLS)
    if "group" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks", pytest.mark.ranks(2))
        metafunc.parametrize("group", marker.args, ids=lambda size: f"{size}ranks", indirect=True)


@pytest.fixture(scope="session")
def ranks(pytestconfig):
    launched = getattr(pytestconfig, "launched_ranks", None)
    pool = launched or LocalRanks()
    yield pool
    pool.stop()


@pytest.fixture
def group(request, ranks):
    """Here it stands for the groups that the ranks put in its place."""
    return ranks, ranks.total if request.param == "all" else request.param


def pytest_pyfunc_call(pyfuncitem):
    if "group" not in pyfuncitem.fixturenames:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pool, size = arguments.pop("group")
    pool.run(size, pyfuncitem.obj, **arguments)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must run every test: {report.longrepr}"
    return report
