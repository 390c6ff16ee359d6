"""Over which ranks and fabrics a placement spreads the tokens."""

import numpy as np

from ubep.scheduler._fast import Ints


def home_ranks(experts: int, ranks: int) -> Ints:
    """Each expert's rank, in order and evenly. With fewer experts than ranks, the idle ranks lie between."""
    return np.arange(experts) * ranks // experts


def distinct(places: Ints) -> Ints:
    """Each token's places once, with -1 for the repeats."""
    places = np.sort(places)
    places[..., 1:][places[..., 1:] == places[..., :-1]] = -1
    return places
