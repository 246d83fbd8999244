"""Findings go in, and ranked verdicts come out, alike for a run's report and for `headrace explain`.

There are two sources of evidence: `engine/reports/rules.py` reads a run's totals, and `diagnostics/explain/rules/`
reads /proc and stacks. A rule of either kind passes its figures to `symptoms.py`, which words them, and `ranking.py`
orders what they find. Start with `verdict.py`, which lists the causes.
"""
