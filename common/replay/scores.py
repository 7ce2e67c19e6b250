"""How a backtest's predictions did, beside simple rules that saw the same history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from gputrim.common.replay.attempts import HAS_GPUS, NAME_PATTERN

WARM_UP = 0.1  # the part of the jobs that serves as history only

_ACTUAL_S = pl.col("runtime_s")
_LIMIT_S = pl.col("time_limit_s")
_USED_MIB = pl.col("used_mib")
_PATTERN = ("user", "pattern")
_REQUEST = (*_PATTERN, "limit_key", "gpus", "nodes")


@dataclass(frozen=True, slots=True)
class PointScore:
    name: str
    jobs: int
    accuracy: float  # the mean of min(predicted, actual) / max(predicted, actual)
    mean_error_h: float
    within_2x: float


@dataclass(frozen=True, slots=True)
class BoundScore:
    name: str
    jobs: int  # for which it gave a bound
    coverage: float
    coverage_interval: tuple[float, float]  # Wilson's, at 95%
    slack: float  # the part of the bound, weighted by the jobs' size, that went unused


@dataclass(frozen=True, slots=True)
class Scores:
    jobs: int
    scored_jobs: int
    runtime: list[PointScore]
    runtime_by_group: list[PointScore]
    runtime_bound: list[BoundScore]
    jobs_with_gpu_memory: int
    gpu_memory_bound: list[BoundScore]


def score(tested: pl.DataFrame) -> Scores:
    ended = tested.filter(_ACTUAL_S > 0, pl.col("ended_at").is_not_null()).select(
        *("user", "name", "partition", "gpus", "nodes", "time_limit_s", "submitted_at", "ended_at"),
        *("runtime_s", "predicted_s", "bound_s", "new_user", "advised_s"),
        *("bound_mib", "trims", "used_mib"),
        pattern=NAME_PATTERN,
        has_gpus=HAS_GPUS,
        limit_key=_LIMIT_S.fill_null(0),
    )
    jobs = _with_baselines(ended).slice(int(WARM_UP * len(ended)))
    measured = jobs.filter(_USED_MIB.is_not_null())
    points = {
        "gputrim": pl.col("predicted_s"),
        "median of the last 5 like requests": pl.coalesce("median_5", "same_name", "last_2"),
        "last run of the same name": pl.coalesce("same_name", "last_2"),
        "mean of the user's last 2": pl.col("last_2"),
        "requested limit": _LIMIT_S,
    }
    if jobs["time_limit_s"].is_null().all():
        del points["requested limit"]
    groups = {"new users": jobs.filter("new_user")}
    if jobs["has_gpus"].n_unique() > 1:  # only these are ever predicted live
        groups["jobs with GPUs"] = jobs.filter("has_gpus")
    if jobs["partition"].n_unique() > 1:
        parts = jobs.sort("partition").partition_by("partition", as_dict=True)
        groups |= {f"partition {name}": part for (name,), part in parts.items()}
    runtime_bounds = {
        "gputrim, 95%": _within_limit(pl.col("bound_s")),
        "gputrim's advised limit, where it gives one": pl.col("advised_s"),
        "most of the last 20 like requests + 15%": _within_limit(pl.col("most_20") * 1.15),
        "twice the user's last 2": _within_limit(pl.col("last_2") * 2),
    }
    memory_bounds = {
        "gputrim, as used for trimming": pl.when("trims").then("bound_mib"),
        "gputrim, with advice from relatives": pl.col("bound_mib"),
        "past peak + 15%": pl.col("most_mib") * 1.15,
        "90th percentile + 15% (Kubernetes VPA's rule)": pl.col("p90_mib") * 1.15,
        "last run": pl.col("last_mib"),
    }
    capped_s, size = _within_limit(_ACTUAL_S), pl.max_horizontal("gpus", "nodes")
    return Scores(
        jobs=len(tested),
        scored_jobs=len(jobs),
        runtime=[s for name, p in points.items() if (s := _point_score(name, jobs, p))],
        runtime_by_group=[
            s for name, part in groups.items() if (s := _point_score(name, part, points["gputrim"]))
        ],
        runtime_bound=[
            found
            for name, bound in runtime_bounds.items()
            if (found := _bound_score(name, jobs, bound, capped_s, size))
        ],
        jobs_with_gpu_memory=len(measured),
        gpu_memory_bound=[
            found
            for name, bound in memory_bounds.items()
            if (found := _bound_score(name, measured, bound, _USED_MIB, size * _ACTUAL_S))
        ],
    )


def _within_limit(seconds: pl.Expr) -> pl.Expr:
    """The limit also stands in for a missing value."""
    return pl.min_horizontal(seconds, _LIMIT_S)


def _with_baselines(jobs: pl.DataFrame) -> pl.DataFrame:
    by_end = jobs.sort("ended_at", maintain_order=True)

    def known(rows: pl.DataFrame, key: Sequence[str], **figures: pl.Expr) -> pl.DataFrame:
        """Each figure as it stood, among the jobs with the same key, at each submission."""
        grouped = rows.sort(key, maintain_order=True)
        then = {name: figure.over(key) for name, figure in figures.items()}
        return jobs.select("submitted_at", *key).join_asof(
            grouped.select("ended_at", *key, **then),
            left_on="submitted_at",
            right_on="ended_at",
            by=key,
            allow_exact_matches=False,
            check_sortedness=False,
        )[list(figures)]

    site = by_end.select("ended_at", site=_ACTUAL_S.rolling_median(200, min_samples=1))
    parts = [
        jobs.select("submitted_at").join_asof(
            site, left_on="submitted_at", right_on="ended_at", allow_exact_matches=False
        )[["site"]],
        known(by_end, ["user"], last_2=_ACTUAL_S.rolling_mean(2, min_samples=1)),
        known(by_end, ["user", "name"], same_name=_ACTUAL_S),
        known(
            by_end,
            _REQUEST,
            median_5=_ACTUAL_S.rolling_median(5, min_samples=1),
            most_20=_ACTUAL_S.rolling_max(20, min_samples=3),
        ),
        known(
            by_end.filter(_USED_MIB.is_not_null()),
            _PATTERN,
            most_mib=_USED_MIB.cum_max(),
            p90_mib=_USED_MIB.rolling_quantile(0.9, "linear", 200, min_samples=1),
            last_mib=_USED_MIB,
        ),
    ]
    return jobs.hstack([column for part in parts for column in part])


def _point_score(name: str, jobs: pl.DataFrame, point_s: pl.Expr) -> PointScore | None:
    if jobs.is_empty():
        return None
    # Where a rule has nothing to say, the limit stands in, or else the site's usual runtime.
    guess_s = _within_limit(pl.coalesce(point_s, _LIMIT_S, "site", 1)).clip(1)
    ratio = pl.min_horizontal(guess_s / _ACTUAL_S, _ACTUAL_S / guess_s)
    figures = jobs.select(
        accuracy=ratio.mean(),
        mean_error_h=(guess_s - _ACTUAL_S).abs().mean() / 3600,
        within_2x=(ratio >= 0.5).mean(),
    )
    return PointScore(name, len(jobs), *figures.row(0))


def _bound_score(
    name: str, jobs: pl.DataFrame, bound: pl.Expr, actual: pl.Expr, weight: pl.Expr
) -> BoundScore | None:
    given = jobs.filter(bound.is_not_null())
    if given.is_empty():
        return None
    coverage, unused, bounded = given.select(
        coverage=(actual <= bound).mean(),
        unused=((bound - actual).clip(0) * weight).sum(),
        bounded=(bound * weight).sum(),
    ).row(0)
    slack = unused / bounded if bounded else 0
    return BoundScore(name, len(given), coverage, _wilson(coverage, len(given)), slack)


def _wilson(rate: float, count: int, z: float = 1.96) -> tuple[float, float]:
    centre = rate + z**2 / (2 * count)
    reach = z * math.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return max((centre - reach) / scale, 0), min((centre + reach) / scale, 1)
