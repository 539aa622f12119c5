"""The running job: its queues, coordinator threads and watchdog.

Only `session`, `spaces`, `launchers` and `operator_errors` can be imported without starting MPI.
"""
