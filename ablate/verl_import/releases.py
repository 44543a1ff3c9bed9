"""Which release of verl will run a sweep, and the first release with each feature that the sweep uses."""

import re
from importlib import metadata

from ablate.errors import InputError

Release = tuple[int, ...]
OLDEST, NEWEST = (0, 4, 0), (0, 9, 1)

ROWS_AS_PROBLEMS = (0, 6, 0)
"""Earlier releases group evaluation rows by their prompt, so 32 copies are logged as mean@32, and not mean@1."""
SCORE_AS_ACC = (0, 7, 0)
"""A grader's plain number is logged as `acc`, and no longer only as `reward`."""
MINIBATCH_SEED = (0, 7, 0)
UNBUFFERED_FILE_LOGGER = (0, 7, 1)
"""The file logger is older, but could lose its last lines, which hold the final score."""
ROLLOUT_SEED = (0, 9, 0)
"""0.6 to 0.8 reject the key, and 0.4 would give every request the same random numbers."""
OLD_REWARD_KEYS_IGNORED = (0, 9, 0)


def choose(version: str | None) -> Release | None:
    """The given version, else the installed one, if there is one."""
    try:
        version = version or metadata.version("verl")
    except metadata.PackageNotFoundError:
        return None
    if not (match := re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", version)):
        raise InputError(f"--verl-version should look like 0.7.1, but is {version!r:.40}.")
    major, minor, patch = (int(part or 0) for part in match.groups())
    if (major, minor, patch) < OLDEST:
        raise InputError(f"--keep-verl needs verl 0.4 or later, and not {version}.")
    # A checkout that calls itself 0.9.0.dev may have none of 0.9.0's features.
    return (major, minor, patch) if "dev" not in version else _before(major, minor, patch)


def _before(major: int, minor: int, patch: int) -> Release:
    return max(OLDEST, (major, minor, patch - 1) if patch else (major, minor - 1, 1))
