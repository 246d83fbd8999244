"""Turns measurements into verdicts, alike for a run's report and for `headrace explain`.

    engine/reports/rules.py --+                      +-- symptoms.py   words each one's figures
      (a run's totals)        +--> findings ---------+
    diagnostics/rules/ -------+                      +-- ranking.py    orders them into verdicts
      (/proc and stacks)

Start with `verdict.py`, which lists the causes.
"""
