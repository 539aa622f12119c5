"""Runs real jobs on an AddressSanitizer build. Arguments: the package's folder, and what to preload."""

import sys
from pathlib import Path

from support.jobs import TESTS, run_job

package, preload = Path(sys.argv[1]).resolve(), sys.argv[2]
ENV = {
    "PYTHONPATH": f"{package}:{TESTS}",
    "PYTHONMALLOC": "malloc",
    "LD_PRELOAD": preload,
    # Python and MXNet free little at exit. The soak command looks for leaks.
    "ASAN_OPTIONS": "detect_leaks=0",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}
SCRIPTS = TESTS / "faults" / "scripts"
SOAK = [TESTS.parent / "benchmarks" / "soak.py", "--operations", "5000", "--allowed-growth", "inf"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
NUMPY_SUITES = [*PYTEST, *sorted(TESTS.glob("ranks/test_numpy_*.py"))]
EXTREMES = "odd_arrays larger_than_the_fusion_buffer threads own_comm_world restart training finalize"
RIGHT_BUILD = f"from kvstore_hvd import _native; assert _native.__file__.startswith({str(package)!r})"

JOBS = {
    "the build in use": (["-c", RIGHT_BUILD], 1, {}),
    "unusual uses": ([SCRIPTS / "extremes.py", *EXTREMES.split()], 2, {}),
    "forks": ([SCRIPTS / "forks.py"], 2, {}),
    "random orders in shared memory": (SOAK, 3, {}),
    "random orders through MPI": (SOAK, 3, {"KVSTORE_HVD_SHARED_MEMORY": 0}),
    "random orders in tiers": (SOAK, 4, {"DDL_OPTIONS": "-mode b:2x2"}),
    "every collective and type": (NUMPY_SUITES, 3, {}),
    "votes": ([*PYTEST, TESTS / "ranks" / "test_forecasts.py"], 2, {}),
    "streams on a stand-in for CUDA": ([*PYTEST, TESTS / "ranks" / "test_gpu_streams.py"], 2, {}),
}

for title, (arguments, ranks, env) in JOBS.items():
    job = run_job(arguments, ranks, env=ENV | env, cwd=package, deadline=600)
    if job.status or "AddressSanitizer" in job.output:
        sys.exit(f"{title}: status {job.status}\n{job.output}")
    print(f"{title}: clean", flush=True)
