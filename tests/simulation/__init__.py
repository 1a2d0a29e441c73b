"""The real servers and workers in one process, under a seeded schedule of faults and on a virtual clock.

`scheduler.py` is the clock, `network.py` the transport, `background.py` the server's threads and `disk.py` its files.
`schedule.py` draws the faults, `job.py` and `liars.py` play them, and `rounds.py` notes what each round has used.
`invariants.py` and `pooled_invariants.py` say what must hold.
To look at one schedule: `python -m benchmarks.simulation --seed N`.
"""
