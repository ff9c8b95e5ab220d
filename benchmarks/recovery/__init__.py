"""Repairing a damaged SmolLM2: which method gives the best student for the time spent?"""
