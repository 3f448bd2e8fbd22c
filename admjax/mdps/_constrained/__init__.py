"""Several objectives on one model: limits on costs, and the trade-off between two rewards.

What policies can earn is a convex set, whose corners are deterministic policies. Each corner is the
best for some weighted sum of the objectives, and so is found by an ordinary solve.
"""
