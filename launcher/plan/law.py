"""Fit a scaling law to a ladder, and forecast a larger run's loss with a range.

The law is `E + A / parameters^a + B / tokens^a`. Separate exponents fit a ladder better, and forecast worse.
"""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from launcher.core.errors import InputError
from launcher.plan import units
from launcher.plan.ladder import LEAST_SIZES, Point, sizes_of

MOST_SIZE_RATIO = 100
MOST_COMPUTE_RATIO = 30_000
RATIO_MARGINS = (4, 30)
"""How many times fewer and more tokens for each parameter than the ladder's a forecast may have."""
WIDEST = 0.12
_HUBER_SCALE = 1e-3
"""Residuals of the loss's logarithm above this count linearly, so that one bad run cannot bend the law."""
_MOST_RESIDUAL = 0.03
_LEAST_NOISE = 1e-3
_LEAST_GAIN = 0.01
_MEDIAN_TO_NINE_IN_TEN = 2.44
"""Of the absolute values of a normal distribution."""
_DRIFT = 0.018
"""The law's own error at e times the ladder's largest size. From two published ladders' large runs."""
_NARROWEST = 0.01


@dataclass(frozen=True)
class Law:
    floor: float
    of_size: float
    of_length: float
    exponent: float
    parameters: float
    tokens: float
    """The two terms are `of_size` and `of_length` at this size and length."""

    @classmethod
    def fit(cls, points: list[Point]) -> "Law":
        import numpy as np
        from scipy.optimize import least_squares

        sizes, lengths, losses = np.array([(each.parameters, each.tokens, each.loss) for each in points]).T
        scales = float(sizes.max()), float(lengths.max())

        def residuals(terms: Any) -> Any:
            return np.log(cls(*terms[:4], *scales).loss(sizes, lengths) / losses)  # type: ignore[call-arg]

        starts = ([*(losses.min() * np.array([0.6, 0.2, 0.2])), exponent] for exponent in (0.2, 0.4, 0.8))
        bounds = ([0, 0, 0, 0.01], [np.inf, np.inf, np.inf, 2])
        fits = (
            least_squares(residuals, each, bounds=bounds, loss="soft_l1", f_scale=_HUBER_SCALE)
            for each in starts
        )
        floor, of_size, of_length, exponent = map(float, min(fits, key=lambda each: each.cost).x)
        return cls(floor, of_size, of_length, exponent, *scales)

    def loss(self, parameters: Any, tokens: Any) -> Any:
        by_size = self.of_size * (parameters / self.parameters) ** -self.exponent
        return self.floor + by_size + self.of_length * (tokens / self.tokens) ** -self.exponent

    def gradient(self, parameters: float, tokens: float) -> list[float]:
        """Of the loss's logarithm, by each of the four terms."""
        size, length = parameters / self.parameters, tokens / self.tokens
        by_size, by_length = size**-self.exponent, length**-self.exponent
        by_exponent = self.of_size * by_size * math.log(size) + self.of_length * by_length * math.log(length)
        return [each / self.loss(parameters, tokens) for each in (1, by_size, by_length, -by_exponent)]


@dataclass(frozen=True)
class Forecast:
    parameters: float
    tokens: float
    loss: float
    loss_range: tuple[float, float]
    """Meant to hold the result nine times in ten."""
    backtest_error: float
    """The median relative error on the ladder's largest size, when that is left out of the fit."""

    def __str__(self) -> str:
        return "{:.3f} (nine times in ten, {:.3f} to {:.3f})".format(self.loss, *self.loss_range)


class Forecaster:
    """The mean of two laws: that of all runs, and that of the larger half of the sizes.

    The smallest models bend the first, and the second has few runs to go by.
    """

    def __init__(self, points: list[Point]) -> None:
        import numpy as np  # Slow to import, and other plans do not need it.

        self.points, self._laws = points, _laws(points)
        law = self._laws[0]
        # A robust fit of four terms passes through four runs, which so tell nothing of the noise.
        residuals = sorted(abs(law.loss(p.parameters, p.tokens) / p.loss - 1) for p in points)
        self._noise = max(_LEAST_NOISE, statistics.median(residuals[4:]))
        self._sensitivity = np.linalg.pinv([law.gradient(p.parameters, p.tokens) for p in points])
        if (residual := statistics.median(residuals)) > _MOST_RESIDUAL:
            raise InputError(
                f"The ladder follows no scaling law: half its runs are {residual:.0%} or more from the best. "
                "Check that all have the same data, tokenizer and validation tokens, and a finished decay."
            )
        sizes, lengths = [each.parameters for each in points], [each.tokens for each in points]
        if self.loss(max(sizes), max(lengths)) > (1 - _LEAST_GAIN) * self.loss(min(sizes), min(lengths)):
            raise InputError("The ladder's loss does not fall with size and length, so it gives no forecast.")
        top = sizes_of(points)[-1]
        lower = _laws([each for each in points if each.parameters < top])
        errors = (_mean(lower, p.parameters, p.tokens) / p.loss - 1 for p in points if p.parameters >= top)
        self.backtest_error = statistics.median(map(abs, errors))
        ratios = [each.tokens / each.parameters for each in points]
        self.sizes = min(sizes), max(sizes)
        self._ratios, self._compute = (min(ratios), max(ratios)), max(p.parameters * p.tokens for p in points)

    def loss(self, parameters: float, tokens: float) -> float:
        return _mean(self._laws, parameters, tokens)

    def most_tokens(self, parameters: float) -> float:
        """Return the greatest length that a forecast may have at this size."""
        return min(
            self._ratios[1] * RATIO_MARGINS[1] * parameters, MOST_COMPUTE_RATIO * self._compute / parameters
        )

    def too_far(self, parameters: float, tokens: float) -> str | None:
        """Say why the ladder tells nothing of such a run, if so."""
        (smallest, largest), (fewest, most), ratio = self.sizes, self._ratios, tokens / parameters
        if not smallest / 2 <= parameters <= MOST_SIZE_RATIO * largest:
            return (
                f"Its models have {units.count(smallest)} to {units.count(largest)} parameters, so it "
                f"reaches from {units.count(smallest / 2)} to {units.count(MOST_SIZE_RATIO * largest)}. "
                "Add a nearer size."
            )
        if not fewest / RATIO_MARGINS[0] <= ratio <= most * RATIO_MARGINS[1]:
            return (
                f"That is {units.rounded(ratio)} tokens for each parameter, and its runs have "
                f"{units.rounded(fewest)} to {units.rounded(most)}. Add a nearer length."
            )
        if tokens > self.most_tokens(parameters):
            return (
                f"That takes {units.rounded(parameters * tokens / self._compute)} times the compute of its "
                f"largest run, and the limit is {MOST_COMPUTE_RATIO:,}. Add a larger or longer run."
            )
        if (margin := self._margin(parameters, tokens)) > WIDEST:
            return (
                f"The range would be ±{margin:.0%}: the runs scatter by {self._noise:.1%} around the law, "
                f"which misses their largest size by {self.backtest_error:.1%} if fitted without it. Add "
                "larger sizes and more lengths, and check each size's learning rate."
            )
        return None

    def forecast(self, parameters: float, tokens: float) -> Forecast:
        if problem := self.too_far(parameters, tokens):
            run = f"{units.count(parameters)} parameters on {units.count(tokens)} tokens"
            raise InputError(f"The ladder gives no forecast for {run}. {problem}")
        loss, margin = self.loss(parameters, tokens), self._margin(parameters, tokens)
        return Forecast(
            parameters, tokens, loss, (loss * (1 - margin), loss * (1 + margin)), self.backtest_error
        )

    def _margin(self, parameters: float, tokens: float) -> float:
        """The runs' noise alone would give too narrow a range: it cannot show that the law itself is off."""
        beyond = max(
            0, math.log(parameters / self.sizes[1]), math.log(parameters * tokens / self._compute) / 2
        )
        drift = _DRIFT * math.sqrt(beyond)  # As of a random walk.
        leverage = math.hypot(*(self._sensitivity.T @ self._laws[0].gradient(parameters, tokens)))
        errors = max(self.backtest_error, self._noise * leverage)  # The back-test has noise in it too.
        return math.hypot(_NARROWEST, _MEDIAN_TO_NINE_IN_TEN * errors, drift)


def _laws(points: list[Point]) -> list[Law]:
    sizes = sizes_of(points)
    upper = sizes[-max(LEAST_SIZES, math.ceil(len(sizes) / 2)) :]
    larger = [each for each in points if each.parameters >= upper[0]]
    # With one run for each size, they would not fix the law's four terms.
    return [Law.fit(points), *([Law.fit(larger)] if 2 * len(upper) <= len(larger) < len(points) else [])]


def _mean(laws: list[Law], parameters: float, tokens: float) -> float:
    return statistics.geometric_mean(float(law.loss(parameters, tokens)) for law in laws)
