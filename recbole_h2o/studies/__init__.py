"""A study is a leaderboard whose entries come from a YAML file, with figures for a paper.

`definition` reads the file, `planning` builds the jobs, and `running` runs them and writes the reports.
"""
