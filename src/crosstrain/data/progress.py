"""Plain progress lines, a few seconds apart, which read as well in a log as in a terminal."""

import time

_SECONDS_APART = 5


class Progress:
    def __init__(self, action: str, total: int | None, unit: str, per_unit: int = 1) -> None:
        self._action, self._total, self._unit, self._per_unit = action, total, unit, per_unit
        self._shown_at = time.monotonic()
        self.done = 0

    def advance(self, amount: int) -> None:
        self.done += amount
        if time.monotonic() - self._shown_at >= _SECONDS_APART:
            self._shown_at = time.monotonic()
            self.show()

    def show(self) -> None:
        digits = int(self._per_unit > 1)
        amounts = (self.done, self._total) if self._total else (self.done,)
        counted = " of ".join(f"{amount / self._per_unit:,.{digits}f}" for amount in amounts)
        print(f"{self._action} {counted} {self._unit}", flush=True)
