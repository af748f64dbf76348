"""What the manual's blocks need: the workspace's programs, one program for all Rust blocks, and a shell.

Nothing is built twice. The build of `cargo test --workspace` stands in for a page's release build.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ranks import DEADLINE

from .pages import BLOCKS, ROOT

EMULATED_DRIVER = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "gpu-check/emulated/libcuda.so.1")
# Pages name fixed ports, so their shells get a network of their own.
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

CARGO = """
cargo() {
  if [[ "$1 $2 $3" == "run --release --" ]]; then "$built/oxcl-cli/oxcl" "${@:4}"; return; fi
  [[ $1 == build ]]
  for name in "${@:2}"; do [[ $name == -* ]] || cp -rsf "$built/$name/." target/release; done
}
"""


def output(*command):
    command = list(map(str, command))
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


def has(*programs):
    return all(shutil.which(program, path=ENVIRONMENT["PATH"]) for program in programs)


@cache
def has_own_network():
    return has("unshare", "ip") and not subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode


@cache
def has_gloo():
    return "gloo: available" in output("oxcl", "doctor") and Path("/usr/include/gloo").exists()


NEEDS = {
    "gpu": (EMULATED_DRIVER.exists, "the emulated driver, which `gpu/check.sh --emulate` builds"),
    "gloo": (has_gloo, "libgloo-dev"),
    "ports": (has_own_network, "iproute2 and leave to make a network namespace"),
    "curl": (lambda: has("curl"), "curl"),
    "thrift": (lambda: has("thrift") and find_spec("thrift"), "Thrift's compiler and Python package"),
}


def why_skipped(block):
    lacking = (what for mark, (is_met, what) in NEEDS.items() if mark in block.marks and not is_met())
    return block.marks.get("skip") or next((f"it needs {what}" for what in lacking), None)


def driver_of(block):
    return {"LD_LIBRARY_PATH": str(EMULATED_DRIVER.parent)} if "gpu" in block.marks else {}


def name_of(block):
    """What a Rust block is called in the one program, and so in the compiler's errors."""
    return re.sub(r"\W", "_", str(block)).lower()


def rust_module(block):
    code = block.text
    if "fn main" not in code:
        given = (
            "" if re.search(r"let (mut )?comm\b", code) else "let mut comm = oxcl::Communicator::from_env()?;"
        )
        code = f"fn main() -> Result<(), Box<dyn std::error::Error>> {{ {given} {code} Ok(()) }}"
    entry = "pub fn enter() -> std::process::ExitCode { std::process::Termination::report(main()) }"
    # The line numbers in errors are then the page's.
    return "\n" * block.line + f"{code}\n{entry}"


class Workshop:
    def __init__(self, folder):
        self.folder = folder
        self.rust_program = self._build_rust_blocks(self._gather())

    def _gather(self):
        """Lays out what cargo built under the names that `cargo build` takes, and returns the library."""
        # These two tests bring the plugins and the stand-in, with the features of the whole workspace.
        targets = ["--bin", "oxcl", "--example", "train", "--test", "plugins", "--test", "stand_in"]
        lines = output("cargo", "build", "--workspace", "--locked", "--message-format=json", *targets)
        for message in map(json.loads, lines.splitlines()):
            if message["reason"] != "compiler-artifact" or message["profile"]["test"]:
                continue
            target, files = message["target"], [Path(name) for name in message["filenames"]]
            if target["kind"] == ["example"]:
                link(self.folder / "built" / target["name"] / "examples" / target["name"], files[0])
            elif {"bin", "cdylib"} & set(target["kind"]):
                manifest = Path(message["manifest_path"]).read_text()
                package = re.search(r'^name = "(.*)"', manifest, re.MULTILINE)[1]
                for file in files:
                    link(self.folder / "built" / package / file.name, file)
            elif target["name"] == "oxcl":
                library = next(file for file in files if file.suffix == ".rlib")
        return library

    def _build_rust_blocks(self, library):
        """The program runs the block that it is started under the name of."""
        blocks = [block for block in BLOCKS if block.language == "rust" and "skip" not in block.marks]
        modules, arms = [], []
        for block in blocks:
            name = name_of(block)
            (self.folder / f"{name}.rs").write_text(rust_module(block))
            modules.append(f"mod {name};")
            arms.append(f'"{Path(block.path or name).name}" => {name}::enter(),')
        source, program = self.folder / "blocks.rs", self.folder / "blocks"
        source.write_text(f"""
            {" ".join(modules)}
            fn main() -> std::process::ExitCode {{
                match std::env::args().next().unwrap().rsplit('/').next().unwrap() {{
                    {" ".join(arms)}
                    other => panic!("no block is called {{other}}"),
                }}
            }}""")
        lints = ["-Dwarnings", "-Aunused_mut", "-Aunused_variables"]
        libraries = ["--extern", f"oxcl={library}", "-L", f"dependency={library.parent}"]
        output("rustc", "--edition=2024", *lints, *libraries, source, "-o", program)
        return program

    def checkout(self, folder, blocks):
        """Makes `folder` look like a checkout in which the reader has saved the page's files."""
        for entry in ROOT.iterdir():
            if entry.is_dir() and entry.name not in ("target", ".git"):
                link(folder / entry.name, entry)
        (folder / "target/release").mkdir(parents=True)
        for block in blocks:
            if "program" in block.marks:
                link(folder / block.path, self.rust_program)
            elif "file" in block.marks:
                (folder / block.path).write_text(block.text)

    def run_shell(self, folder, blocks):
        """Runs `blocks` in one shell, until one goes wrong. Gives whether each passed, and its output."""
        script = [f"built='{self.folder}/built'", CARGO]
        for block in blocks:
            body = f"{{\n{block.text}}}"
            if driver := driver_of(block):
                body = f"(export LD_LIBRARY_PATH='{driver['LD_LIBRARY_PATH']}'; {body})"
            if "fails" in block.marks:
                body = f"if {body}; then echo 'this was meant to fail'; exit 1; fi"
            script.append(f"{body} >{block.line}.log 2>&1\n: >{block.line}.passed")
        network = OWN_NETWORK if has_own_network() else []
        command = [*network, "bash", "-e", "-o", "pipefail", "-c", "\n".join(script)]
        with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, start_new_session=True) as shell:
            with contextlib.suppress(subprocess.TimeoutExpired):
                shell.wait(DEADLINE)
            # A page may leave a job running in the background.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

        def outcome(log):
            return log.with_suffix(
                ".passed"
            ).exists(), log.read_text() if log.exists() else "It was not reached."

        return {block: outcome(folder / f"{block.line}.log") for block in blocks}


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(to)
