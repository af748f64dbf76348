"""Runs the manual's fenced blocks, as `pages.py` describes."""

import os
import re
import sys
from functools import cache

import pytest

import oxcl
from ranks import fork_ranks, free_port, python

from .pages import BLOCKS
from .workshop import NEEDS, Workshop, driver_of, link, name_of, why_skipped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the manual's commands are for Linux")

MARKS = {*NEEDS, "fails", "file", "output", "program", "ranks", "skip", "varies"}


def on_page(block):
    return [other for other in BLOCKS if other.page == block.page]


def shell_blocks(block):
    return [other for other in on_page(block) if other.language == "sh" and not other.path]


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture(scope="module")
def shell(workshop, tmp_path_factory):
    """The output of a shell block. The first that is asked for runs all those of its page."""

    @cache
    def run_page(first):
        folder = tmp_path_factory.mktemp("checkout")
        workshop.checkout(folder, on_page(first))
        return workshop.run_shell(folder, [each for each in shell_blocks(first) if not why_skipped(each)])

    def output_of(block):
        if reason := why_skipped(block):
            pytest.skip(f"{block}: {reason}")
        passed, output = run_page(on_page(block)[0])[block]
        assert passed, f"{block}\n{block.text}\n{output}"
        return output

    return output_of


def run_rust(block, workshop, folder):
    link(program := folder / name_of(block), workshop.rust_program)
    python("-m", "oxcl", "run", "-n", block.marks.get("ranks", 2), "--", program, env=driver_of(block))


def run_python(block):
    """The ranks are forked, since importing torch takes seconds."""
    ranks, port = int(block.marks.get("ranks", 2)), free_port()
    code = compile("\n" * block.line + block.text, block.page, "exec")

    def rank_of(rank):
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        names = {"__name__": "__main__"}
        if "comm." in block.text and "Communicator(" not in block.text:
            names["comm"] = oxcl.Communicator()
        exec(code, names)
        return names

    fork_ranks(ranks, rank_of)


def check_output(block, output):
    """The ranks' lines come in any order, and a page may wrap a long one or leave its end out."""

    def pattern(word):
        is_figure = re.search(r"\d", word) and not re.fullmatch(r"#?\d\d?,?", word)
        return r"\S+" if is_figure and "varies" in block.marks else re.escape(word)

    for line in filter(str.strip, block.text.splitlines()):
        words = r"\s+".join(map(pattern, line.split()))
        assert re.search(rf"(?<!\w){words}(?!\w)", output), f"{block} expects\n{line}\nin\n{output}"


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_block(block, workshop, shell, tmp_path):
    assert set(block.marks) <= MARKS, f"{block} has an unknown mark"
    assert block.marks.get("skip") != "", f"{block} is skipped without a reason"
    if reason := why_skipped(block):
        pytest.skip(f"{block}: {reason}")
    elif block.path:
        users = [each for each in shell_blocks(block) if each.line > block.line and block.path in each.text]
        assert users, f"no shell block uses {block.path}"
        shell(users[0])
    elif "output" in block.marks:
        check_output(block, shell([each for each in shell_blocks(block) if each.line < block.line][-1]))
    elif block.language == "sh":
        shell(block)
    elif block.language == "rust":
        run_rust(block, workshop, tmp_path)
    elif block.language == "python":
        run_python(block)
    else:
        pytest.fail(f"nothing runs {block}: mark it as pages.py describes")
