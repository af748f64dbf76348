"""The stand-in for libnccl.so.2 that the wheel carries, against PyTorch and NVIDIA's own header."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import oxcl
from ranks import DEADLINE, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in needs Linux")

PACKAGE = Path(oxcl.__file__).parent
LIBRARY = PACKAGE / "lib/libnccl.so.2"
HEADER = PACKAGE / "include/nccl.h"
SCENARIOS = Path(__file__).parents[2] / "crates/oxcl-nccl-abi/tests/stand_in/c"


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def nvidia(tmp_path):
    """The compiler's flags for NVIDIA's header, which needs little from CUDA's."""
    spec = find_spec("nvidia") and find_spec("nvidia.nccl")
    if not spec:
        pytest.skip("NVIDIA's NCCL is not installed")
    (tmp_path / "cuda_runtime.h").write_text("#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;")
    (tmp_path / "cuda_fp16.h").touch()
    return ["-I", Path(next(iter(spec.submodule_search_locations))) / "include", "-I", tmp_path]


def test_torch_binds_all_its_symbols_to_the_stand_in(tmp_path):
    importer = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    if not importer.exists():
        pytest.skip("this torch was built without NCCL")
    wanted = set(re.findall(r"\b(nccl\w+)$", output("nm", "-D", "--undefined-only", importer), re.MULTILINE))
    log = ["env", "LD_DEBUG=bindings", f"LD_DEBUG_OUTPUT={tmp_path}/log"]
    python("-m", "oxcl", "run", "--nccl", "--", *log, sys.executable, code="import torch")
    bound = {}
    for path in tmp_path.iterdir():
        with path.open() as lines:
            found = (
                re.search(r"libtorch_cuda\.so \[0\] to (\S+) .*`(nccl\w+)'", x) for x in lines if "`nccl" in x
            )
            bound |= {match[2]: Path(match[1]) for match in found if match}
        path.unlink()
    assert len(wanted) >= 38
    assert bound == dict.fromkeys(wanted, LIBRARY)


def test_a_program_built_for_nvidias_library_runs_unchanged(nvidia, tmp_path):
    real = nvidia[1].parent / "lib"
    sources = [SCENARIOS / name for name in ("harness.c", "calls.c", "life.c")]
    program = tmp_path / "scenarios"
    output(
        "cc",
        *nvidia,
        *sources,
        "-o",
        program,
        "-pthread",
        "-ldl",
        real / "libnccl.so.2",
        f"-Wl,-rpath,{real}",
    )
    for name in "collectives", "types_and_ops", "split", "non_blocking", "configuration", "simulation":
        command = [program, name, "processes", "host"]
        done = python("-m", "oxcl", "run", "--nccl", "--", *command, env={"CUDA_VISIBLE_DEVICES": ""})
        assert done.stdout == "passed\n"


def test_the_header_agrees_with_nvidias(nvidia, tmp_path):
    ours, theirs = (
        re.sub(r"/\*.*?\*/", "", x.read_text(), flags=re.S) for x in (HEADER, nvidia[1] / "nccl.h")
    )
    functions = set(re.findall(r"\b(nccl\w+)\(", theirs))
    declarations = {name: text for text, name in re.findall(r"^(\w[\w *]* (nccl\w+)\([^)]*\);)", ours, re.M)}
    assert functions <= set(declarations)

    constants = {*re.findall(r"\b(nccl\w+) *= ", theirs), *re.findall(r"#define (NCCL_\w+) +[-\dN]", theirs)}
    constants -= {"ncclNumOps_dummy"}
    fields = re.findall(r"(\w+);", re.search(r"struct ncclConfig_v22800 {(.*?)}", theirs, re.S)[1])
    values = [*sorted(constants), *(f"offsetof(ncclConfig_t, {field})" for field in fields)]
    values += [f"config.{field}" for field in fields]
    values += [
        "info.size",
        "info.magic",
        "info.estimatedTime",
        "sizeof(ncclUniqueId)",
        "NCCL_VERSION(2, 8, 4)",
    ]
    assert len(values) > 80
    # The compiler refuses a function that is declared again in another way.
    lines = [
        "#include <nccl.h>",
        "#include <stddef.h>",
        "#include <stdio.h>",
        *map(declarations.get, functions),
    ]
    lines += [
        "ncclConfig_t config = NCCL_CONFIG_INITIALIZER; ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;"
    ]
    lines += ["int main(void) {", *(f'printf("{value} %ld\\n", (long)({value}));' for value in values), "}"]
    (tmp_path / "values.c").write_text("\n".join(lines))

    def printed(*flags):
        output("cc", *flags, tmp_path / "values.c", "-o", tmp_path / "values")
        return output(tmp_path / "values").splitlines()

    assert printed("-I", HEADER.parent) == printed(*nvidia)
