"""From prompts alone, at equal CPU time: which method gives the student the most right answers?"""
