"""The explicit format of the Storm model checker."""
