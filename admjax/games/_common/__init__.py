"""What the solvers share: a game's arrays, the measure of regret, and path following."""
