"""A posterior predictive check that names the misfit (Gelman, Meng and Stern 1996).

Each statistic is of the standardised residuals, of the data and of a replicate under each draw.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from numpyro_ibp.data.labels import Names
from numpyro_ibp.families.stock import UNKNOWN
from numpyro_ibp.results.posterior import Posterior, spaced
from numpyro_ibp.results.through_model import like_the_data

_DRAWS = 40  # replicates, which give a statistic's deviation to within a ninth
_CELLS = 2**17  # bounds the time on large data, whose rows are sampled
_FALSE_ALARMS = 1e-4  # the chance of one for each statistic, were its law Gaussian
_MOST_NAMED = 5  # so that a message fits a line
_MOST_PAIRED = 256  # columns; of more, evenly spaced ones are paired
# The least difference worth a word, and the words for too much and for too little.
_WORDS = {
    "size": (0.15, "more noise than the model", "less noise than the model"),
    "tails": (0.03, "heavier tails than the model", None),
    "skew": (0.1, "noise skewed upward", "noise skewed downward"),
    "zeros": (0.05, "more zeros than the model", "fewer zeros than the model"),
    "rows": (0.25, "more noise than the model", None),
    "pairs": (0.2, "noise that is correlated", "noise that is negatively correlated"),
}


def _statistics(
    x: np.ndarray, noise: np.ndarray, seen: np.ndarray, paired: np.ndarray
) -> dict[str, np.ndarray]:
    noise = seen * np.clip(noise, -30, 30)
    cells = np.maximum(seen.sum(0), 1)
    size = abs(noise).sum(0) / cells
    own = noise / (size + 1e-12)  # so that a column's shape is judged apart from its size
    bounded = np.clip(own, -3, 3)
    central = np.clip(noise / np.maximum(size, 1), -3, 3)
    together = np.maximum(1.0 * seen[:, paired].T @ seen[:, paired], 1)
    centred = (bounded - seen * bounded.sum(0) / cells)[:, paired]
    products = centred.T @ centred / together / (np.pi / 2)
    return {
        "size": np.log(size + 1e-3),
        "tails": np.sqrt((own**2).sum(0) / cells + 1e-6).clip(max=2),
        # A soft sign about the mean. With a hard one, a rare event among many equal cells would
        # move the mean past them all.
        "skew": -np.tanh(2 * (central - seen * central.sum(0) / cells)).sum(0) / cells,
        "zeros": (seen & (x == 0)).sum(0) / cells,
        "rows": np.log((abs(noise).sum(1) + 1) / (seen.sum(1) + 1)),
        "pairs": products[np.triu_indices(len(paired), 1)],
    }


def _listed(what: str, names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    if len(names) == 1:
        return f"{what} {names[0]} has"
    return f"{what}s {', '.join(names[:_MOST_NAMED])}{more} have"


def _labels(names: Names, positions: np.ndarray) -> list[str]:
    labels = None if names is None else list(names)
    return [str(j) if labels is None else repr(labels[j]) for j in positions]


def misfits(posterior: Posterior) -> Iterator[str]:
    rows, x = posterior.sample(_CELLS)
    law = posterior.form.law
    rng = np.random.default_rng(0)
    seen = ~np.isnan(x)
    x = np.nan_to_num(x)
    pairs = []
    paired = np.array(spaced(range(x.shape[1]), _MOST_PAIRED))
    draws = spaced(posterior.predictive, _DRAWS)
    for mean, scale, new in like_the_data(posterior, rows, _DRAWS) if law is UNKNOWN else ():
        pairs.append([_statistics(y, (y - mean) / (scale + 1e-12), seen, paired) for y in (x, new)])
    for index in np.resize(np.arange(len(draws)), _DRAWS - len(pairs)):
        at = posterior.on_rows(rows, draws[index])
        mean = law.mean(*at)
        scale = np.sqrt(law.variance(*at)) + 1e-12
        counted = seen & (law.gross(x, *at) < 0.5)
        pairs.append(
            [_statistics(y, (y - mean) / scale, counted, paired) for y in (x, law.sample(rng, *at))]
        )

    columns = _labels(posterior.labels.columns, np.arange(x.shape[1]))
    first, second = (paired[each] for each in np.triu_indices(len(paired), 1))
    names = {
        "rows": ("row", _labels(posterior.labels.rows, rows)),
        "pairs": (
            "column pair",
            [f"({columns[i]}, {columns[j]})" for i, j in zip(first, second, strict=True)],
        ),
    }
    for name, (least, *words) in _WORDS.items():
        found, replicated = (np.array([pair[i][name] for pair in pairs]) for i in (0, 1))
        if not found.size or (name == "zeros" and not law.counts):
            continue
        gaps = found.mean(0) - replicated.mean(0)
        errors = replicated.std(0, ddof=1)
        bar = -special.stdtrit(_DRAWS - 1, _FALSE_ALARMS / len(gaps))
        excess = gaps / np.maximum(bar * np.maximum(errors, np.median(errors)), least)
        what, labels = names.get(name, ("column", columns))
        for sign, word in zip((1, -1), words, strict=True):
            worst = np.argsort(-sign * excess)[: (sign * excess > 1).sum()]
            if word and len(worst):
                yield f"{_listed(what, [labels[j] for j in worst])} {word}"
