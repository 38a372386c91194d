"""How the benchmarks turn the times of interleaved rounds into one figure."""

import statistics


def ratios(above, below):
    """Round by round."""
    return [a / b for a, b in zip(above, below, strict=True)]


def ratio(rounds):
    """Their median, with half the distance between the quartiles."""
    low, median, high = statistics.quantiles(rounds, method="inclusive") if len(rounds) > 1 else rounds * 3
    return f"{median:.2f} ±{(high - low) / 2:.2f}"


def short(layout):
    """A layout's name without its factors of 1."""
    factors = [factor for factor in str(layout).split(" × ") if not factor.endswith(" 1")]
    return ", ".join(factors).replace("queries 1, ", "").replace("ulysses 1, ", "") or "one rank"
