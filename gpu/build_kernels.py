#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that oxcl ships. Needs pip, but no GPU and no toolkit."""

import argparse
import ctypes
import subprocess
import sys
from pathlib import Path

# A driver refuses PTX that is newer than itself, so this is the oldest CUDA that oxcl supports.
NVRTC = "nvidia-cuda-nvrtc-cu12==12.0.140"
OPTIONS = [
    "--gpu-architecture=compute_70",
    "--std=c++17",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
]
ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "crates/oxcl-cuda/kernels"


def load_nvrtc() -> ctypes.CDLL:
    """Installs the pinned compiler under target/, apart from any other."""
    home = ROOT / "target" / NVRTC.replace("==", "-")
    lib = home / "nvidia/cuda_nvrtc/lib"
    if not lib.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(home), NVRTC], check=True)
    # NVRTC opens this by name, which succeeds only if it is loaded already.
    ctypes.CDLL(str(next(lib.glob("libnvrtc-builtins.so.12.*"))))
    return ctypes.CDLL(str(lib / "libnvrtc.so.12"))


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_ptx() -> str:
    nvrtc = load_nvrtc()
    headers = sorted(KERNELS.glob("*.cuh"))
    program = ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        (KERNELS / "kernels.cu").read_bytes(),
        b"kernels.cu",
        len(headers),
        strings([header.read_text() for header in headers]),
        strings([header.name for header in headers]),
    ):
        sys.exit("NVRTC refused the program")

    def result(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), strings(OPTIONS))
    if status or result("ProgramLog").strip():
        sys.exit(result("ProgramLog"))
    lines = (" ".join(line.split()) for line in result("PTX").splitlines())
    return "".join(f"{line}\n" for line in lines if line and not line.startswith("// ."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the committed PTX is out of date")
    check = parser.parse_args().check
    path, ptx = KERNELS / "kernels.ptx", compile_ptx()
    if not check:
        path.write_text(ptx)
    elif path.read_text() != ptx:
        sys.exit(f"{path.relative_to(ROOT)} is out of date: run gpu/build_kernels.py")


if __name__ == "__main__":
    main()
