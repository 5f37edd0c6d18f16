"""Each token's log-probability, from a head that never holds all the logits."""


class ScoresTokens:
    pass
