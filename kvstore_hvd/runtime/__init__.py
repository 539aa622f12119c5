"""The running job: its queues, coordinator threads and watchdog.

Only `session`, `spaces`, `launchers`, `operator_errors` and `unread` can be imported without starting MPI.
"""
