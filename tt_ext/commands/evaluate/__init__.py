"""`tune run tt_ext/evaluate`: the student before and after, against the teacher, on held-out data."""
