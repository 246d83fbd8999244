"""A run's trace of events goes in, and its progress and its `Report` come out.

`totals.py` adds the events up, with a `timeline.py` that `usage.py` also feeds. `rules.py` finds causes in the totals,
`forecast.py` predicts gains from them, and `charts.py` lays them out for a page. Start with `report.py`.
"""
