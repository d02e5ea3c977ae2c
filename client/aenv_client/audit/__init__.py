"""`aenv audit`: finding the tasks that are broken, flaky or hackable, with plain declared episodes.

survey        looks at what the solution changes, and at what the set-up leaves readable
cheats        makes, from that, the cheats that could apply
probes        runs the survey, and then the solution, doing nothing and the cheats
verdicts      says what their rewards mean
"""
