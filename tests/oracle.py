"""What the operations mean, in NumPy and float64, one segment at a time."""

import numpy as np

from tests.helpers import is_good, wide


def rows_by_segment(data, ids, segments):
    rows = wide(data).reshape(ids.size, *data.shape[ids.ndim :])
    order = np.argsort(ids.ravel(), kind="stable")
    cuts = np.searchsorted(ids.ravel()[order].astype(np.int64), np.arange(segments + 1))
    return [rows[order[start:stop]] for start, stop in zip(cuts, cuts[1:], strict=False)]


def per_segment(function, data, ids, segments):
    results = [function(rows) for rows in rows_by_segment(data, ids, segments)]
    return np.array(results).reshape(segments, *data.shape[ids.ndim :])


def segment_sum(data, ids, segments):
    data = wide(data)
    total = np.zeros((segments, *data.shape[ids.ndim :]), data.dtype)
    np.add.at(total, ids[is_good(ids, segments)], data[is_good(ids, segments)])
    return total


def gather(x, ids, fill=0):
    x, good = wide(x), is_good(ids, len(x))
    result = np.full((*ids.shape, *x.shape[1:]), fill, x.dtype)
    result[good] = x[ids[good]]
    return result
