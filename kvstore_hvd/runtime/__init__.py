"""The running job: its queues, coordinator threads and watchdog.

Only `session`, `spaces` and `operator_errors` may be imported before the job starts: others start MPI.
"""
