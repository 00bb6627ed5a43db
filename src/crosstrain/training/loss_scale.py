"""Dynamic loss scaling, which keeps small float16 gradients from vanishing."""

from crosstrain.results.records import Record

GROWTH_INTERVAL = 2000


class LossScale(Record):
    value: float = 2.0**15
    steps_since_change: int = 0

    def after(self, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(value=self.value / 2)
        if self.steps_since_change + 1 == GROWTH_INTERVAL:
            return LossScale(value=self.value * 2)
        return LossScale(value=self.value, steps_since_change=self.steps_since_change + 1)
