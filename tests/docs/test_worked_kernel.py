"""Builds the files of docs/adding-an-op.md, and runs the catalogue's suites on their op.

The op joins a program of its own, so that the library need not be built again with it.
"""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from test_snippets import FILE_NAME, LIBRARIES, ROOT, blocks

# This stands in for the line in core/kernels.h that would put the kernel into the back end's table.
LAUNCH = """#include "core/backend.h"
#include "core/kernels/scan.h"
namespace pullback {
namespace cpu { PULLBACK_SCAN_KERNELS(PULLBACK_DECLARE_RUN) }
template <class Kernel> void launch(Device, const Kernel& k) { cpu::run(k); }
template void launch(Device, const kernel::DiscountedSum&);
}
"""
SUITES = [
    *(ROOT / "tests/cpp" / name for name in ("catalogue_test.cpp", "support.cpp")),
    *(ROOT / "tests/catalogue" / name for name in ("catalogue.cpp", "draw.cpp", "table.cpp")),
]


def test_worked_kernel_passes_the_catalogue(tmp_path):
    files = {"launch.cpp": LAUNCH}
    for line, code in blocks(ROOT / "docs/adding-an-op.md", "cpp"):
        if name := FILE_NAME.match(code):
            files[name[1]] = f'#line {line} "docs/adding-an-op.md"\n{code}'
    whole_library = (ROOT / "train/include/pullback/pullback.h").read_text()
    files["ops/include/pullback/pullback.h"] = whole_library + '#include "pullback/scan.h"\n'
    for name, code in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)

    folders = [tmp_path, tmp_path / "ops/include", ROOT, *ROOT.glob("*/include")]
    compiler = ["c++", "-std=c++20", *(f"-I{folder}" for folder in folders)]

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)

    def compile_object(number, source):
        run(*compiler, "-c", source, "-o", f"{number}.o")
        return f"{number}.o"

    emulation = f"-I{ROOT}/tests/cuda/emulation"
    run(*compiler, emulation, "-c", "-x", "c++", "backends/cuda/scan.cu")
    sources = [*SUITES, *(name for name in files if name.endswith(".cpp"))]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_object, range(len(sources)), sources))
    libraries = ["-lpullback", "-lgtest_main", "-lgtest"]
    run("c++", *objects, f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", *libraries)

    tests = subprocess.run(
        [tmp_path / "a.out", "--gtest_filter=*discounted_sum*"], capture_output=True, text=True
    )
    assert tests.returncode == 0, tests.stdout
    assert "OK ] Catalogue.DerivativesToThirdOrder/discounted_sum" in tests.stdout
