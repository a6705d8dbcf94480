"""Configurations of the generator. Each restricts it to one class of programs."""

from dataclasses import dataclass, field, replace

from tests.soak.families import EXTERNAL, FAMILIES
from tests.soak.methods import FLIP_METHODS, METHODS
from tests.soak.samplers import SAMPLERS

_FAMILIES = dict.fromkeys(FAMILIES, 1.0) | dict.fromkeys(EXTERNAL, 0.4)
_FAMILIES |= {"Bernoulli": 4, "Bernoulli vector": 2, "sign": 1.5, "generate": 0.3, "kl_penalty": 0.3, "Argmax": 0.4}
_FAMILIES |= {"Subset": 0.6, "Ranking": 0.6, "Normal": 0.5, "two points": 0.7}
del _FAMILIES["binary Categorical"]  # only chains use it


@dataclass(frozen=True)
class Profile:
    """Each dictionary maps the options of one random choice to their relative probabilities.

    The counts of sites and of compound statements are targets, which the generator may miss in either direction.
    With `chain`, the program is a Markov chain whose sites are all enumerated, in a block if `marginalize` is set.
    """

    families: dict = field(default_factory=_FAMILIES.copy)
    methods: dict = field(
        default_factory=lambda: {name: method.frequency for name, method in METHODS.items() if method.frequency}
    )
    site_counts: dict = field(default_factory=lambda: {2: 0.65, 3: 0.35})
    compound_counts: dict = field(default_factory=lambda: {0: 0.05, 1: 0.35, 2: 0.45, 3: 0.15})
    record_offsets: dict = field(default_factory=lambda: {None: 0.75, 0.15: 0.18, 0.0: 0.07})
    max_outcome_count: int = 2**13
    episodes: bool = True
    chain: bool = False
    marginalize: bool = False
    plain: bool = False


SECOND_ORDER_METHODS = ("Score", "shared samples", "nested samples", "no baseline", "Enumerate", "Pathwise")

# Larger programs, whose estimators are all unbiased at second order.
_LARGE = Profile(
    families={"Bernoulli": 5, "two points": 1},
    methods=dict.fromkeys(SECOND_ORDER_METHODS, 1),
    site_counts={4: 1, 5: 1, 6: 1},
    compound_counts={2: 1, 3: 2, 4: 1},
    record_offsets={None: 1},
    max_outcome_count=2**14,
    episodes=False,
)
_WITH_FLIP = _LARGE.methods | dict.fromkeys(FLIP_METHODS, 1.5)
_UNNAMED = Profile(
    families={"Bernoulli": 3, "Bernoulli vector": 2, "OneHot": 1, "Categorical": 1, "two points": 1, "Normal": 0.5},
    record_offsets={None: 1},
    episodes=False,
)

PROFILES = {
    "default": Profile(),
    "large": _LARGE,
    "replay": replace(_LARGE, record_offsets={0.15: 1}),
    "flip": replace(_LARGE, methods=_WITH_FLIP),
    "structured": replace(_LARGE, families={"Subset": 2, "Ranking": 1, "Argmax": 1}, methods=_WITH_FLIP),
    "unnamed": replace(_UNNAMED, methods={"unnamed": 1, "unnamed, pathwise": 1}),
    "muprop": replace(_UNNAMED, methods={"MuProp": 3, "Score": 1, "Pathwise": 1}),
    "chain": Profile(chain=True),
    "marginalized-chain": Profile(chain=True, marginalize=True),
    "plain": Profile(
        families=dict.fromkeys(SAMPLERS, 1.0) | {"Bernoulli": 2, "uniform < p": 2, "Normal": 0.5},
        site_counts={2: 1, 3: 2, 4: 1},
        compound_counts={0: 0.05, 1: 0.25, 2: 0.45, 3: 0.25},
        record_offsets={None: 1},
        max_outcome_count=2**15,
        episodes=False,
        plain=True,
    ),
}
