"""The definition of a benchmark."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase


@dataclass
class Table:
    """One benchmark: `metrics` for each subject in each case.

    `measure(subject, scale, **cases[case])` returns a value for each metric, or None if the subject does not support
    the case or is not installed. Every subject supports the first case. `scale` multiplies sizes and durations: it is
    1, or far less with `--tiny`.

    `subjects` are tickwheel's, and each is shown with its ratio to the best of `peers`. They must use only the public
    API and import no peer, because `--compare` runs them on other versions. `baselines` are shown without a ratio.
    `share_of` names a baseline or a case. tickwheel's `share_metrics` are also shown as a percentage of those there.

    A higher value is better for rates (metrics that contain "/s") and for `higher_is_better`; otherwise a lower one is.
    """

    name: str
    title: str
    measure: Callable
    _: KW_ONLY
    metrics: list[str]
    subjects: list[str]
    peers: list[str] = field(default_factory=list)
    baselines: list[str] = field(default_factory=list)
    cases: dict[str, dict] = field(default_factory=lambda: {"": {}})
    share_of: str | None = None
    share_metrics: tuple[str, ...] = ("drain/s",)
    higher_is_better: list[str] = field(default_factory=list)
    rounds: int = 5

    @property
    def all_subjects(self):
        return self.subjects + self.peers + self.baselines

    @property
    def first_case(self):
        return next(iter(self.cases))

    def is_higher_better(self, metric):
        return "/s" in metric or metric in self.higher_is_better

    def without_peers(self):
        return replace(self, peers=[], baselines=[])

    def select(self, subject_patterns, case_patterns):
        """Keep the subjects and the cases whose names match one of the shell-style patterns."""

        def filter_names(names, patterns):
            return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]

        return replace(
            self,
            subjects=filter_names(self.subjects, subject_patterns),
            peers=filter_names(self.peers, subject_patterns),
            baselines=filter_names(self.baselines, subject_patterns),
            cases={case: self.cases[case] for case in filter_names(self.cases, case_patterns)},
        )


def create_size_cases(parameter, *sizes):
    """Return one case for each of `sizes`, which `measure` receives as `parameter`."""
    return {f"{size:,}": {parameter: size} for size in sizes}
