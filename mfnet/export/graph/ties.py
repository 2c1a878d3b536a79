"""Sorting things into the sets that ties between pairs of them make."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def tied_sets(count: int, ties: ArrayLike) -> NDArray[np.int64]:
    """For things numbered from 0, the number of each one's set. `ties` is N x 2."""
    first, second = np.asarray(ties, np.int64).reshape(-1, 2).T
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return np.asarray(connected_components(links, directed=False)[1], np.int64)
