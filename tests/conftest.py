import gc
import os
import zlib
from importlib.metadata import version

# Set before JAX's first use. The four CPU devices are for the tests of sharding. Tests spend most of their time
# compiling, so LLVM is told not to optimise; XLA's own passes still run.
FLAGS = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
if not version("jaxlib").startswith("0.11."):  # these compile about a quarter faster
    FLAGS += " --xla_cpu_use_new_xtile_lowering=false --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{FLAGS} {os.environ.get('XLA_FLAGS', '')}"
os.environ["GRADICE_VERIFY"] = "1"  # checks the IR after every pass

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run a fixed share of the tests")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.getoption("--one-in") == 0]


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that the imports left.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()
