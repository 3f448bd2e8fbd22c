"""`check_contract`: one test of the rules that every problem keeps."""
