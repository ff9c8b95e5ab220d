"""Before a run: will it fit, and will it work?"""
