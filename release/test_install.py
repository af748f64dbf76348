"""Installs HEAD by every route, far from the checkout, and runs an all-reduce on what was installed.

The builds are unoptimised and share one target folder. In a new CARGO_HOME, a folder of other people's crates
stands in for the registry, so that ours can be published there.
"""

import hashlib
import json
import re
import shutil
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from release.commands import ROOT, run

PROGRAMS = Path(__file__).with_name("programs")
LICENCES = ["LICENSE-APACHE", "LICENSE-MIT"]
TAG = "manylinux_2_28"
SUMS = "sum 3\n" * 2


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield folder
    shutil.rmtree(folder / "target", ignore_errors=True)


@pytest.fixture(scope="module")
def source(scratch):
    """A repository of one commit, since cargo cannot fetch from a shallow clone."""
    folder = scratch / "source"
    folder.mkdir()
    run("git", "archive", "--output", scratch / "source.tar", "HEAD", cwd=ROOT)
    run("tar", "-xf", scratch / "source.tar", cwd=folder)
    git = ["git", "-c", "user.name=oxcl", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "--all"], ["commit", "--message", "HEAD"]):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def version(source):
    return tomllib.loads((source / "Cargo.toml").read_text())["workspace"]["package"]["version"]


@pytest.fixture(scope="module")
def crates(source, scratch):
    """What would be published."""
    members = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=source))["packages"]
    private = [f"--exclude={member['name']}" for member in members if member["publish"] == []]
    into = scratch / "crates"
    run("cargo", "package", "--workspace", *private, "--no-verify", cwd=source, CARGO_TARGET_DIR=into)
    return sorted(into.glob("package/*.crate"))


def seal(folder, checksum):
    (folder / ".cargo-checksum.json").write_text(json.dumps({"files": {}, "package": checksum}))


@pytest.fixture(scope="module")
def registry(source, scratch):
    """Links to the crates in Cargo.lock. `cargo vendor` would wait for all other builds, and hold them up."""
    locked = tomllib.loads((source / "Cargo.lock").read_text())["package"]
    checksums = {(crate["name"], crate["version"]): crate.get("checksum") for crate in locked}
    for crate in json.loads(run("cargo", "metadata", "--locked", "--format-version=1", cwd=source))[
        "packages"
    ]:
        if crate["source"]:
            unpacked = Path(crate["manifest_path"]).parent
            (folder := scratch / "registry" / unpacked.name).mkdir(parents=True)
            for entry in unpacked.glob("[!.]*"):
                (folder / entry.name).symlink_to(entry)
            seal(folder, checksums[crate["name"], crate["version"]])
    return scratch / "registry"


@pytest.fixture(scope="module")
def build(registry, scratch):
    """Runs a command that compiles."""
    (home := scratch / "cargo").mkdir()
    config = f"source.crates-io.replace-with = 'local'\nsource.local.directory = '{registry}'\n"
    (home / "config.toml").write_text(config)
    variables = {
        "CARGO_HOME": home,
        "CARGO_TARGET_DIR": scratch / "target",
        "CARGO_INCREMENTAL": 0,
        "CARGO_PROFILE_DEV_OPT_LEVEL": 0,
        "CARGO_PROFILE_DEV_DEBUG": "false",
        "CARGO_PROFILE_DEV_DEBUG_ASSERTIONS": "false",
        "MATURIN_PEP517_ARGS": "--profile dev",
        "PIP_NO_CACHE_DIR": 1,
    }
    return lambda *command, cwd=scratch: run(*command, cwd=cwd, **variables)


@pytest.fixture(scope="module")
def distributions(source, scratch, build):
    """The source distribution, and the portable wheel that is built from it."""
    into = scratch / "dist"
    build("maturin", "build", "--sdist", "--zig", "--compatibility", TAG, "--out", into, cwd=source)
    return next(into.glob("*.tar.gz")), next(into.glob("*.whl"))


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def check_command(oxcl):
    has_gloo = Path("/usr/include/gloo/config.h").exists()
    for backend in ["native", "gloo"] if has_gloo else ["native"]:
        bench = [oxcl, "bench", "all-reduce", "-n", 2, "--sizes", "4K", "--calls", 2, "--backend", backend]
        report = json.loads(run(*bench, "--json"))
        assert (report["ranks"], report["backend"], report["wrong"]) == (2, backend, 0)


def check_cargo(build, where, dependency):
    """Installs the command, and starts under it a program that depends on the library."""
    here = Path.cwd()
    build("cargo", "install", "--locked", "--debug", "--root", here, *where, "oxcl-cli")
    check_command(here / "bin/oxcl")

    # With the features of syn that the command's build had, the two share all their crates.
    (here / "Cargo.toml").write_text(
        f"""
        package = {{ name = "sum", edition = "2024" }}
        bin = [{{ name = "sum", path = "sum.rs" }}]
        dependencies.oxcl = {dependency}
        build-dependencies.syn = {{ version = "3", features = ["full"] }}
        """
    )
    shutil.copy(PROGRAMS / "sum.rs", here)
    built = build("cargo", "build", "--message-format=json-render-diagnostics", cwd=here).splitlines()
    [program] = filter(None, (json.loads(line).get("executable") for line in built))
    assert run(here / "bin/oxcl", "run", "-n", 2, "--", program) == SUMS


def check_pip(build, requirement):
    """Installs into a new environment, and uses it from the command, from Python and from C."""
    venv = Path.cwd() / "venv"
    python, oxcl = venv / "bin/python", venv / "bin/oxcl"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    build(sys.executable, "-m", "pip", "--python", python, "install", requirement)
    check_command(oxcl)
    assert run(oxcl, "run", "-n", 2, "--", python, shutil.copy(PROGRAMS / "sum.py", ".")) == SUMS

    [package] = venv.glob("lib/python*/site-packages/oxcl")
    run("cc", PROGRAMS / "sum.c", "-I", package / "include", package / "lib/libnccl.so.2", "-o", "sum")
    # The program has no path to the library: the command has to find it.
    assert run(oxcl, "run", "--nccl", "--", "./sum") == SUMS


def test_crates(crates, build, source, registry, version):
    for crate in crates:
        run("tar", "-xf", crate, "-C", registry)
        seal(folder := registry / crate.stem, hashlib.sha256(crate.read_bytes()).hexdigest())
        for name in LICENCES + ["README.md"] * (crate.stem in (f"oxcl-{version}", f"oxcl-cli-{version}")):
            assert (folder / name).read_bytes() == (source / name).read_bytes()
    check_cargo(build, [], f'"{version}"')


def test_cargo_from_git(build, source):
    check_cargo(build, ["--git", source.as_uri()], f'{{ git = "{source.as_uri()}" }}')


def test_pip_from_git(build, source):
    check_pip(build, f"git+{source.as_uri()}")


def test_source_distribution(build, distributions, version):
    with tarfile.open(distributions[0]) as archive:
        files = {name.removeprefix(f"oxcl-{version}/") for name in archive.getnames()}
    assert files >= {*LICENCES, "README.md", "Cargo.lock"}
    check_pip(build, distributions[0])


def test_wheel(build, distributions, source):
    check_pip(build, distributions[1])
    [info] = Path("venv").glob("lib/python*/site-packages/oxcl-*.dist-info")
    assert sorted(file.name for file in (info / "licenses").iterdir()) == LICENCES
    description = message_from_bytes((info / "METADATA").read_bytes()).get_payload(decode=True).decode()
    assert description.strip() == (source / "README.md").read_text().strip()
    assert "[torch.backends]" in (info / "entry_points.txt").read_text()


def test_wheel_is_manylinux(distributions):
    wheel = distributions[1]
    assert f"-cp311-abi3-{TAG}_" in wheel.name
    verdict = " ".join(run("auditwheel", "show", wheel).split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_', verdict)[1]) <= 28, verdict

    # A function that the old glibc lacks is linked without a version, which auditwheel does not notice.
    with zipfile.ZipFile(wheel) as archive:
        for name in ("oxcl/_native.abi3.so", "oxcl/lib/libnccl.so.2"):
            needed = re.findall(r" U (\S+)", run("nm", "--dynamic", archive.extract(name)))
            assert needed
            assert [symbol for symbol in needed if not re.search("^_?Py|@GLIBC_", symbol)] == []
