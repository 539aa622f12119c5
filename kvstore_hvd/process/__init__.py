"""What the package changes in the process: how it exits, forks and takes signals.

Nothing here knows the runtime, which passes in what is to be called. Importing `abort`, `exceptions`,
`exits`, `forks` or `mpi_finalize` starts MPI.
"""
