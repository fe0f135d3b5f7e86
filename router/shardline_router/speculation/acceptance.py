"""How often a kind of draft is right."""


class Acceptance:
    """An average of recent outcomes, which leans on a wider one while it has few of its own."""

    _PRIOR_WEIGHT = 8  # in outcomes

    def __init__(self, prior: "Acceptance | float", memory: int) -> None:
        """It forgets an outcome over about `memory` calls of `add`."""
        self._prior, self._kept = prior, 1 - 1 / memory
        self._right = self._tried = 0.0

    @property
    def chance(self) -> float:
        prior = self._prior.chance if isinstance(self._prior, Acceptance) else self._prior
        return (self._right + prior * self._PRIOR_WEIGHT) / (self._tried + self._PRIOR_WEIGHT)

    def add(self, right: int, wrong: int) -> None:
        """With no outcome it only forgets, so that a drafter which did badly is tried again."""
        self._right = self._right * self._kept + right
        self._tried = self._tried * self._kept + right + wrong
        if isinstance(self._prior, Acceptance):
            self._prior.add(right, wrong)
