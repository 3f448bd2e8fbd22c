"""What the solvers share: checked arguments, a game's arrays and the measure of regret."""
