"""What the package changes in the process: how it exits, forks and takes signals.

Nothing here knows the runtime, which passes in what is to be called. `exit_order` and `signals` may be
imported before the job starts: the other modules start MPI.
"""
