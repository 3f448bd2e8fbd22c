"""A small POMDP whose beliefs drift, so that very many of them matter."""

import numpy as np

import admjax as adm


def orchard(growth=0.2, *, n=4, offset=0.0, fatal=False):
    """Pests grow unseen. Wait, scout or spray. If `fatal`, their last level ends the episode."""
    stay, levels = np.eye(n), np.arange(n)
    up, down = stay[np.minimum(levels + 1, n - 1)], stay[np.maximum(levels - 3, 0)]
    calm = np.stack([stay, stay, 0.9 * down + 0.1 * stay], 1)
    T = calm + growth * np.stack([up - stay, up - stay, 0 * stay], 1)
    R = offset + (10 - 14 * (levels / (n - 1)) ** 2)[:, None] - np.array([[0, 0.5, 9]])
    seen = np.eye(3)[np.round(2 * levels / (n - 1)).astype(int)]
    O = np.stack([share * seen + (1 - share) / 3 for share in (0.3, 0.7, 0)])
    start, ends = 0.6 * stay[0] + 0.4 * stay[1], fatal & (levels == n - 1)
    return adm.DiscretePOMDP(T, R, O, 0.95, start=start, terminal=ends)
