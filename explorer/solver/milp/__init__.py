"""The MILP: what it chooses among, its formulation, and solving it with HiGHS."""
