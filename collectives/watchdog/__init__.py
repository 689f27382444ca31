"""Finds the rank that is to blame when a job fails or stops, and ends the job with one report.

`state` is what a rank tells of itself, `board` is where that is posted, `verdict` finds the fault in all ranks'
states, and `report` puts it into words; the launcher uses these too. In each rank, `guard` runs two threads: the
`courier`, which talks to the store, and the `timekeeper`, which never does.
"""
