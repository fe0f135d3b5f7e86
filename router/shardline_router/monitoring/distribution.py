"""A histogram that takes many equal values at once, without the lock that Prometheus's has."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Distribution:
    def __init__(self, meaning: str, bounds: Iterable[float]) -> None:
        self._meaning, self._bounds = meaning, [*bounds, float("inf")]
        self._names = [floatToGoString(b) for b in self._bounds]  # type: ignore[no-untyped-call]
        self._counts, self._sum = [0] * len(self._bounds), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str, **labels: str) -> HistogramMetricFamily:
        family = HistogramMetricFamily(name, self._meaning, labels=[*labels])
        buckets = zip(self._names, accumulate(self._counts), strict=True)
        family.add_metric([*labels.values()], [*buckets], self._sum)
        return family
