"""Models from rows of data: tables of outcomes and logs of transitions, in files or frames."""
