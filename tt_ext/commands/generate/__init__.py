"""`tune run tt_ext/generate`: the teacher answers the prompts, into a file that trains as it is."""
