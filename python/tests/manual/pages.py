"""Reads the manual: its fenced blocks, code spans, links and anchors.

Every block is run, or says why not. The words after a block's language, which readers never see, say how:

| Block | What the tests do |
|---|---|
| `sh` | Run it under `bash -e`, in one shell with the page's others. With `fails`, it must fail |
| `text output` | Look for its lines in what the last `sh` block printed. With `varies`, figures may differ |
| `rust`, `python` | Run it on 2 ranks, or `ranks=N`. If it does not make `comm`, that is given |
| `rust program=PATH` | Build it, with its own `main`, to a path that a later `sh` block must run |
| Any, with `file=NAME` | Save it under a name that a later `sh` block must use |
| Any, with `skip="REASON"` | Report it as skipped |

A block may also name what it needs, from `NEEDS` in `workshop.py`, and is skipped where that is missing.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]


@dataclass(frozen=True, eq=False)
class Block:
    page: str
    line: int
    language: str
    marks: dict[str, str]
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def path(self):
        """Where a shell block finds it, if it is not run by itself."""
        return self.marks.get("file") or self.marks.get("program")


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()
        self.blocks, self.spans, self.links, self.anchors = [], [], [], set()
        tokens = MarkdownIt().enable("table").parse(path.read_text())
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type in ("fence", "code_block"):
                language, *words = shlex.split(token.info) or [""]
                marks = dict(word.partition("=")[::2] for word in words)
                self.blocks.append(Block(self.name, token.map[0] + 1, language, marks, token.content))
            elif token.type == "inline":
                self.spans += [each.content for each in token.children if each.type == "code_inline"]
                targets = (each.attrs.get("href") or each.attrs.get("src") for each in token.children)
                self.links += filter(None, targets)
                if before.type == "heading_open":
                    self._add_anchor("".join(each.content for each in token.children))

    def _add_anchor(self, title):
        """As GitHub does, which numbers a title that comes again."""
        anchor = first = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        count = 0
        while anchor in self.anchors:
            count += 1
            anchor = f"{first}-{count}"
        self.anchors.add(anchor)

    def __str__(self):
        return self.name


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))]
BLOCKS = [block for page in PAGES for block in page.blocks]
