"""What the libraries export is what is bound, under our prefix, with no unwanted dependency."""

import re
from fnmatch import fnmatchcase

import pytest

from pyllama.capi import INCLUDE_DIR

from . import binding, elf, reference
from .toolchain import HEADERS, PREFIX, SHARED, WITH_HEADERS, build, elf_only

pytestmark = elf_only
every_binary = pytest.mark.parametrize(
    "binary", [*elf.ENGINE, *elf.PLUGINS, *elf.MODULES], ids=lambda path: path.name
)

ENGINE_NAME = re.compile(r"(?<![a-z_])(llama|ggml|gguf|mtmd|clip|common|(de)?quantize|iq\dxs)_")
UNWANTED_LIBRARY = re.compile(r"lib(g|i)?omp|libssl|libcrypto|curl|http")
UNWANTED_SYMBOL = re.compile(r"^(GOMP|omp|__kmpc|SSL|OPENSSL|EVP|curl)_|httplib|^getaddrinfo$")


def unprefixed(symbols):
    """Those without our prefix, in C or in a C++ function's mangled name."""
    return {symbol for symbol in symbols if not re.match(rf"(_Z\d+)?{PREFIX}", symbol)}


def stock_imports(binary):
    return set(filter(ENGINE_NAME.search, unprefixed(elf.linkage(binary).imports)))


def unwanted_dependencies(binary):
    linkage = elf.linkage(binary)
    libraries = filter(UNWANTED_LIBRARY.search, linkage.needs)
    return {*libraries, *filter(UNWANTED_SYMBOL.search, linkage.imports)}


def c_functions(library):
    exports = elf.linkage(library).exports
    return {name.removeprefix(PREFIX) for name in exports if name.startswith(PREFIX)}


@pytest.fixture(scope="module")
def declared():
    return reference.declared_functions(INCLUDE_DIR)


def test_every_function_of_the_bound_headers_is_bound(declared):
    assert set(declared.values()) >= set(HEADERS)
    wanted = {name for name, header in declared.items() if header in HEADERS}
    assert wanted - binding.FUNCTIONS.keys() == set()


def test_every_bound_function_is_exported():
    assert {PREFIX + name for name in binding.FUNCTIONS} - elf.engine_exports() == set()


@pytest.mark.parametrize("library", elf.ENGINE, ids=lambda path: path.name)
def test_every_exported_function_is_bound_or_from_another_header(library, declared):
    elsewhere = {name for name, header in declared.items() if header not in HEADERS}
    # ggml-base also serves its plugins, through headers that are not installed.
    internal = ["stamp_*", "watch"]  # our own additions
    if library.stem.endswith("ggml-base"):
        internal += ["ggml_*", "quantize_*", "dequantize_*", "iq?xs_*"]

    unbound = c_functions(library) - binding.FUNCTIONS.keys() - elsewhere
    assert c_functions(library) & binding.FUNCTIONS.keys()
    assert {name for name in unbound if not any(fnmatchcase(name, it) for it in internal)} == set()


@every_binary
def test_only_entry_points_are_exported_without_the_prefix(binary):
    # A C++ symbol that merely mentions a renamed type cannot clash with a stock one either.
    exports = {name for name in elf.linkage(binary).exports if PREFIX not in name}

    if binary in elf.PLUGINS:
        assert exports - {"ggml_backend_score"} == {"ggml_backend_init"}
    elif binary in elf.MODULES:
        assert exports == {f"PyInit_{binary.name.partition('.')[0]}"}
    else:
        assert exports == set()


@every_binary
def test_no_engine_function_is_imported_by_its_stock_name(binary):
    assert stock_imports(binary) == set()


@every_binary
def test_no_library_is_known_or_needed_by_a_stock_name(binary):
    linkage = elf.linkage(binary)
    names = [*linkage.needs, linkage.soname or ""]

    assert [name for name in names if re.match(r"lib(llama|ggml|mtmd)", name)] == []


@every_binary
def test_no_openmp_openssl_or_http_client(binary):
    assert unwanted_dependencies(binary) == set()


def test_the_checks_notice_a_careless_library(tmp_path):
    source = """
        #include "llama.h"
        int omp_get_max_threads(void);
        int careless(void) { return llama_max_devices() + omp_get_max_threads(); }
    """
    build(tmp_path / "libssl.so", "int nothing;", *SHARED)
    link = (f"-L{tmp_path}", "-Wl,--no-as-needed", "-lssl")
    library = build(tmp_path / "careless.so", source, *SHARED, *WITH_HEADERS, *link)

    assert stock_imports(library) == {"llama_max_devices"}
    assert unwanted_dependencies(library) == {"libssl.so", "omp_get_max_threads"}
