"""Rewrites the generated parts of `docs/performance.md`."""

from collections.abc import Sequence

from bench import markdown
from bench.sections import Contests, Section


def targets_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out verdicts."""
    return markdown.table(["Work", "Target", "Reached", "Met"], rows)


def for_terminal(section: Section, contests: Contests) -> str:
    """Return a section's tables and verdicts."""
    rendered = section.render(contests)
    verdicts = [targets_table([each.cells() for each in rendered.verdicts])] if rendered.verdicts else []
    failures = [failure for contest in contests.values() for failure in contest.failures]
    return "\n\n".join([*rendered.blocks, *verdicts, *failures])
