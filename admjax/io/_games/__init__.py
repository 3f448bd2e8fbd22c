"""Games and teams: `.nfg` and `.dpomdp`."""
