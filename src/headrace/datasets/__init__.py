"""Turns a pipeline into an ordered sequence of values that can be resumed after any of them.

A `LogicalPlan` goes in: a source, the order to read it in, and steps. Chunks of values come out, each with the state
after any one value on demand. Start with `physical_plan.py`, which builds a chain of nodes for a plan:

    source --> StagedNode --> Packing, Grouping, ShuffleNode or MixNode --> StagedNode --> epochs.py --> Loader
               read, map, filter         need all earlier values,           collate, map
               on the engine's workers   so run in the caller's thread

`ordering.py` decides which record comes where, `streaming.py` reads sources that have no length, and `states.py` stores
a place. `sources.py` has the two protocols that plug-ins implement.
"""
