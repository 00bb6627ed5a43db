"""Each token's next one, learnt by the cross-entropy of logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from crosstrain.errors import CrosstrainError
from crosstrain.graph.builder import Builder
from crosstrain.graph.graph import INPUTS, LABELS, OUTPUTS, Fields, Input
from crosstrain.graph.operations import BATCH, Shape
from crosstrain.models.draws import generator
from crosstrain.objectives.classification import log_probabilities
from crosstrain.objectives.metrics import PERPLEXITY, SHARES, Metric
from crosstrain.objectives.objective import Objective
from crosstrain.results.records import Evaluation, Scores

SAMPLE_TEMPERATURE = 0.8
_ACCURACY = replace(SHARES[0], title="next-token accuracy", heading="accuracy")


class TokenScores(Scores):
    perplexity: float
    accuracy: float


class TokenEvaluation(Evaluation):
    test: TokenScores
    validation: TokenScores | None = None


@dataclass(frozen=True)
class LanguageModel(Objective):
    outputs: int
    tokens_per_sample: int
    smoothing: float = 0.0
    metrics: tuple[Metric, ...] = (PERPLEXITY, _ACCURACY)
    reported: tuple[Metric, ...] = metrics
    evaluation_type: type[Evaluation] = TokenEvaluation

    def misfit(self, shape: Shape) -> str | None:
        # A vocabulary is often padded to a round size.
        if shape[:-1] == (self.tokens_per_sample,) and shape[-1] >= self.outputs:
            return None
        return (
            f"windows of {self.tokens_per_sample} tokens from a vocabulary of {self.outputs}, each "
            "of which needs its logits; give it `head: language_model`, or end it with "
            "`dense: {units: classes}`"
        )

    def build_loss(self, builder: Builder, outputs: Mapping[str, str]) -> tuple[str, list[str]]:
        labels = builder.declare(Input(LABELS, (BATCH, self.tokens_per_sample), "int", "target"))
        weights = builder.declare(Input("weights", (BATCH,), "float", "target"))

        def losses(smoothing: float) -> str:
            each = builder.cross_entropy(outputs[OUTPUTS], labels, smoothing=smoothing)
            return builder.mean(each, axes=(1,))

        plain = losses(0.0)
        weighted = builder.multiply(losses(self.smoothing) if self.smoothing else plain, weights)
        predicted = builder.argmax(outputs[OUTPUTS], axis=2)
        right = builder.cast(builder.equal(predicted, labels), dtype="float")
        sums = (builder.sum(x, axes=(0,)) for x in (plain, builder.mean(right, axes=(1,))))
        return builder.sum(weighted, axes=(0,)), list(sums)

    def build_served(self, builder: Builder, outputs: str) -> dict[str, str]:
        return {"logits": outputs}

    def judge(self, outputs: Fields, fields: Fields) -> np.ndarray:
        # A window at a time, since a whole batch's logits in float64 can take gigabytes.
        at = np.arange(self.tokens_per_sample)
        pairs = zip(outputs[OUTPUTS], fields[LABELS], strict=True)
        losses = [-log_probabilities(logits)[at, wanted].mean() for logits, wanted in pairs]
        right = outputs[OUTPUTS].argmax(2) == fields[LABELS]
        return np.column_stack([losses, losses, right.mean(1)])

    def scores(self, judged: np.ndarray, labels: np.ndarray) -> TokenScores:
        loss, _, accuracy = judged.mean(0).tolist()
        perplexity = PERPLEXITY.of_mean(loss)
        return TokenScores(samples=len(labels), loss=loss, perplexity=perplexity, accuracy=accuracy)

    def predictions(self, judged: np.ndarray) -> np.ndarray:
        """Each window's loss stands for its many answers."""
        return judged[:, 0].astype(np.float32)

    def continuation(
        self,
        predict: Callable[[Fields], Fields],
        prompt: Sequence[int],
        count: int,
        temperature: float,
        seed: int,
    ) -> tuple[int, ...]:
        """At a temperature of 0 each token is the likeliest. All frameworks draw alike."""
        tokens, random = list(prompt), generator(seed, "continuation")
        for _ in range(count):
            # The graph takes whole windows. No token sees those after it, so zeros fill the rest.
            seen = tokens[-self.tokens_per_sample :]
            window = np.pad(seen, (0, self.tokens_per_sample - len(seen)))
            outputs = predict({INPUTS: window[None]})[OUTPUTS]
            logits = outputs[0, len(seen) - 1, : self.outputs].astype(np.float64)
            if np.isnan(logits).any():
                raise CrosstrainError("the model's output is not a number")
            noise = temperature * random.gumbel(size=len(logits))
            tokens.append(int(np.argmax(logits + noise)))
        return tuple(tokens[len(prompt) :])
