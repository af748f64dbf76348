"""What the manual refers to exists: pages, anchors, files, flags, variables and names in the code."""

import json
import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from .pages import PAGES, ROOT, Page
from .workshop import output

# These belong to other programs, or to the reader.
FOREIGN = {
    "--open",
    "NCCL_COMM_ID",
    "channelId",
    "getDeviceMr",
    "irecvConsumed",
    "ncclGet",
    "ncclPut",
    "pTimer",
    "shrink_group",
    "split_group",
}


@cache
def sources():
    """The text of every file of the project but the manual and these tests, by its path."""
    folders = [entry for entry in ROOT.iterdir() if entry.is_dir() and entry.name not in ("target", "docs")]
    files = [*ROOT.glob("*"), *(file for each in folders if each.name[0] != "." for file in each.rglob("*"))]
    files += (ROOT / ".ci").rglob("*")
    names = {file.relative_to(ROOT).as_posix(): file for file in files if file.is_file()}
    left_out = re.compile(r"^README.md$|^python/tests/manual/|__pycache__|\.(so|ptx)$")
    return {
        name: file.read_text(errors="replace") for name, file in names.items() if not left_out.search(name)
    }


@cache
def known_words():
    text = "\n".join(f"{name} {text}" for name, text in sources().items() if not name.endswith(".md"))
    words = set(re.findall(r"\w+", text)) | set(re.findall(r"--\w[\w-]*", text))
    commands = re.findall(r"^  (\w+)  ", output("oxcl", "--help"), re.MULTILINE)
    return words.union(*(flags_of(command) for command in commands if command != "help"))


@cache
def flags_of(command):
    return set(re.findall(r"(?<![\w-])--?\w[\w-]*", output("oxcl", command, "--help")))


def mentions(page):
    """The code spans, and the commands of the shell blocks, skipped ones too."""
    blocks = (block.text.replace("\\\n", " ") for block in page.blocks if block.language == "sh")
    return [*page.spans, *(line.split(" # ")[0] for text in blocks for line in text.splitlines())]


def is_there(target, start):
    url = urlsplit(target)
    path = (start.parent / unquote(url.path)).resolve() if url.path else start
    return url.scheme or (path.exists() and (not url.fragment or url.fragment in Page(path).anchors))


OTHER_PAGES = [Page(ROOT / name) for name in sources() if name.endswith(".md")]


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=str)
def test_links_lead_somewhere(page):
    assert [target for target in page.links if not is_there(target, page.path)] == []


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if page.name not in readme.links] == []


def test_cargo_run_can_only_mean_the_command():
    """The README's first command names no program, and the shell of `workshop.py` only pretends to run it."""
    packages = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1"))["packages"]
    targets = [target for package in packages for target in package["targets"]]
    assert [target["name"] for target in targets if target["kind"] == ["bin"]] == ["oxcl"]


def test_the_pages_that_the_code_names_exist():
    named = {
        (name, page)
        for name, text in sources().items()
        for page in re.findall(r"docs/[\w-]+\.md[#\w-]*", text)
    }
    assert named
    assert [(name, page) for name, page in named if not is_there(page, ROOT / "README.md")] == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_paths_exist(page):
    folders = "|".join({re.escape(name.split("/")[0]) for name in sources() if "/" in name} | {"docs"})
    paths = re.findall(rf"(?:(?<![\w/.-])|(?<=-I))((?:{folders})/[\w./-]*)", "\n".join(mentions(page)))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_commands_have_their_flags(page):
    wrong = []
    for mention in mentions(page):
        for command, rest in re.findall(
            r"(?:\boxcl|cargo run --release --) ([a-z]+)\b(.*?)(?= -- |$)", mention
        ):
            flags = re.findall(r"(?<= )--?[a-z][\w-]*", rest)
            wrong += [(command, flag) for flag in flags if flag not in flags_of(command)]
    assert wrong == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_variables_flags_and_names_are_in_the_code(page):
    # Plain words could be anything, so this looks at those with a hump, an underscore, a path or a call.
    name = r"--\w[\w-]*|\w*[a-zA-Z0-9]_\w+|\w*[a-z][A-Z]\w*|(?<=::)\w+|\w+(?=::|\()"
    names = {found for span in page.spans for found in re.findall(name, span)}
    assert sorted(names - known_words() - FOREIGN) == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_our_variables_are_settings(page):
    settings = "".join(text for name, text in sources().items() if "oxcl-core/src/settings/" in name)
    variables = set(re.findall(r"\bOXCL_[A-Z_]+", page.path.read_text()))
    assert [variable for variable in variables if f'"{variable}"' not in settings] == []
