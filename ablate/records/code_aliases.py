"""`code_aliases` in a run's config.json."""

from ablate.values import Value


class CodeAlias(Value):
    """Release 0.1.0 put hashes of whole files into run ids. Code that still behaves the same keeps those hashes."""

    name: str
    """A trick's name, or a reward's call, as in `compute_score(scale)`."""
    parameters: list[str]
    """Those that the trick had then."""
    fingerprint: str
    file_digests: list[str]
