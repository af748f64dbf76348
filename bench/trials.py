"""Short trials find each peer's best settings. Their figures are kept, so that later reports skip them."""

import hashlib
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from bench.programs import Job
from bench.results import FOLDER, Contest, Results
from bench.rounds import MIB, SIZES, Entrant, Timer, hold, timed

DEFAULT = "default"
TRIALS = 2
# Larger calls take long, and rank the settings as this one does.
LARGEST = 32 * MIB
# The margins by which a trial rules out the defaults. The largest calls are the steadiest.
CLEAR_LEAD, CLEAR_LEAD_OF_LARGEST = 4, 1.25


def shortlist(trial: Contest, size: int) -> list[str]:
    """Return the best setting at the nearest size that was tried, and the defaults.

    The defaults stay so that a lucky trial cannot leave a peer worse off than no tuning.
    """
    if not trial.figures:
        return [DEFAULT]
    near = min(trial.sizes(), key=lambda tried: max(tried + 1, size + 1) / min(tried + 1, size + 1))
    times = {setting: geometric_mean(runs[near]) for setting, runs in trial.figures.items()}
    winner = min(times, key=times.__getitem__)
    is_clear = times.get(DEFAULT, 0) > times[winner] * (
        CLEAR_LEAD_OF_LARGEST if size > LARGEST else CLEAR_LEAD
    )
    return [winner] if is_clear or winner == DEFAULT else [DEFAULT, winner]


def tuned(
    library: str, identity: object, job: Job, timers: Mapping[str, Timer], sizes: Sequence[int]
) -> list[Entrant]:
    """Enter each of a library's settings at the sizes where it is shortlisted.

    The trials are held again when `identity`, which describes the library and its settings, changes.
    """
    digest = hashlib.sha256(repr((library, identity, job)).encode()).hexdigest()[:16]
    path = FOLDER / "trials" / f"{job.op}-{digest}.json"
    if path.exists():
        trial = Results.load(path).contests[library]
    else:
        tried = [0] if job.op == "barrier" else [min(size, LARGEST) for size in SIZES]
        entrants = [timed(setting, timer, tried) for setting, timer in timers.items()]
        trial = hold(f"{job.op}, trial of {library}'s settings", entrants, TRIALS)
        if trial.figures and not trial.failures:
            Results("", {library: trial}).save(path)
    entered = {setting: [size for size in sizes if setting in shortlist(trial, size)] for setting in timers}
    return [timed(f"{library}: {setting}", timers[setting], won) for setting, won in entered.items() if won]
