"""Fitting variants' rates to their measured times, so that choosing by the rates loses the least."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from anyshape.compiler.dtype import Array
from anyshape.targets.gpu.runtime.tuned import TunedCosts

_STEPS, _STRIDE = 1500, 0.04  # of the descent, which moves the rates' logarithms
_SHARPNESS = 30  # of the smooth stand-in for taking the cheapest variant
_ACCURACY = 0.3  # the weight of the squared error in the times, beside the time that the choices lose
_INERTIA = 1e-5  # holds a rate that the measurements say nothing about


class Measurement(NamedTuple):
    nanoseconds: float
    counts: Sequence[int]
    built_in: Sequence[int]  # rates

    def estimate(self, rates: Sequence[int]) -> float:
        return max(sum(rate * count for rate, count in zip(rates, self.counts, strict=True)) / 16, 1)


Contest: TypeAlias = Mapping[str, Measurement]  # the variants of one site at one size, by name


def loss(
    contests: Sequence[Contest], rates: Mapping[str, Sequence[int]], importance: Sequence[float] | None = None
) -> float:
    """How much slower than the best the chosen variant is, on average. `rates` replaces built-in ones."""

    def lost(contest: Contest) -> float:
        chosen = min(contest, key=lambda name: contest[name].estimate(rates.get(name, contest[name].built_in)))
        return contest[chosen].nanoseconds / min(x.nanoseconds for x in contest.values()) - 1

    return statistics.fmean(map(lost, contests), importance)


def fit(contests: Sequence[Contest], importance: Sequence[float] | None = None) -> TunedCosts:
    """`importance` weighs the contests, as by their shares of a model's time. By default they count alike."""
    built_in = {name: list(x.built_in) for contest in contests for name, x in contest.items()}
    numbers, width = {name: at for at, name in enumerate(built_in)}, max(map(len, built_in.values()))
    counts, took = np.zeros((len(contests), len(numbers), width)), np.full((len(contests), len(numbers)), np.nan)
    for row, contest in enumerate(contests):
        for name, x in contest.items():
            counts[row, numbers[name], : len(x.counts)], took[row, numbers[name]] = x.counts, x.nanoseconds
    counts /= 16
    usual = np.array([rates + [0] * (width - len(rates)) for rates in built_in.values()], float)
    ratios = took / np.maximum((counts * usual).sum(2), 1)
    shares = np.nanmean(counts / took[..., None], 0)  # of a time, for each unit of a rate
    least = 0.02 / np.where(shares > 0, shares, np.inf)  # a rate of zero could never grow
    start = np.maximum(usual * np.nanmedian(ratios, 0)[:, None], least)
    rates = _descend(counts, took, start, np.array(importance or [1.0] * len(contests))[:, None])
    fitted = {name: [round(x) for x in rates[at, : len(built_in[name])]] for name, at in numbers.items()}
    return TunedCosts(fitted, built_in, float(np.nanmedian(ratios)))


def _descend(counts: Array, took: Array, start: Array, importance: Array) -> Array:
    """RMSprop, on the expected loss of a soft choice plus the squared error of the estimates' logarithms."""
    timed, best = ~np.isnan(took), np.nanmin(took, 1, keepdims=True)
    took = np.where(timed, took, best)
    losses = np.log(took / best) * importance / importance.sum()
    weights = timed * (best / took) ** 2 * np.minimum(importance / importance.mean(), 1)  # the nearly best count most
    weights *= _ACCURACY / weights.sum()
    moved, power = np.zeros_like(start), np.zeros_like(start)
    for step in range(_STEPS):
        terms = counts * (start * np.exp(moved))
        estimates = terms.sum(2) + 1
        cheapest = np.where(timed, estimates, np.inf).min(1, keepdims=True)
        odds = timed * np.minimum(cheapest / estimates, 1) ** _SHARPNESS
        odds /= odds.sum(1, keepdims=True)
        regret = odds * (losses - (odds * losses).sum(1, keepdims=True))
        choosing = _SHARPNESS * (3 * step > _STEPS)  # the times come first, or the descent would stop far from them
        slope = (2 * weights * np.log(estimates / took) - choosing * regret) / estimates
        gradient = (slope[..., None] * terms).sum(0) + 2 * _INERTIA * moved
        power += (gradient**2 - power) / min(step + 1, 50)
        moved -= _STRIDE * (1 - step / _STEPS) * gradient / (np.sqrt(power) + 1e-12)
    return np.asarray(start * np.exp(moved))
