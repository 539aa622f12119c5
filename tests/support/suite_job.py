"""One job that runs tests of a suite on every rank, and what became of each of them."""

import contextlib
import os
import signal
import tempfile
import time

from support.jobs import start_job
from support.suite_reports import COLLECTION, Reports, heading


class SuiteJob:
    """A test is "file::name". Methods raise AssertionError once the job is of no use."""

    def __init__(self, paths, tests, ranks, *, deadline, env=None, **options):
        """It imports `paths` and runs `tests`. `deadline` is for the start, each test and the end."""
        self._tests, self._ranks = list(tests), ranks
        # Python would pass over a missing folder, and test the default release once more.
        for release in filter(None, (env or {}).get("PYTHONPATH", "").split(os.pathsep)):
            assert os.path.isdir(release), f"{release} is missing. `make test` installs it."
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="suite-"))
            self._reports = Reports(folder)
            self._reports.write_plan(tests)
            arguments = ["-m", "pytest", "-qq", "-s", "-p", "no:cacheprovider", *paths, f"--reports={folder}"]
            if not tests:
                arguments.append("--assert=plain")  # a listing is quicker without rewritten asserts
            # Plug-ins would add seconds to each rank's start. The developer's options are not for the ranks.
            env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": None, **(env or {})}
            self._job = stack.enter_context(
                start_job(arguments, ranks, env=env, deadline=deadline, **options)
            )
            self.close = stack.pop_all().close

    def await_collection(self):
        """For each rank, the `tests` that it found, and why files are `broken`."""
        self._job.wait_until(lambda: len(self._read(COLLECTION)) == self._ranks, "collect its tests")
        return self._read(COLLECTION)

    def await_pass(self, test):
        position = self._tests.index(test)

        def is_decided():
            reports = self._read(position)
            return len(reports) == self._ranks or any(report["problem"] for report in reports.values())

        self._job.renew_deadline()
        if why := self._job.why_not(is_decided, "finish this test"):
            raise AssertionError(f"The job {why}.{self._stacks()}\n{self._output_of(test)}")
        if any(report["problem"] for report in self._read(position).values()):
            # The other ranks may be about to fail too, and one of them may know the cause.
            self._job.why_not(lambda: len(self._read(position)) == self._ranks, "end")
            problems = {rank: report["problem"] for rank, report in self._read(position).items()}
            raise AssertionError(f"{describe_by_rank(problems)}\n{self._output_of(test)}")

    def await_clean_end(self):
        self._job.renew_deadline()
        job = self._job.finish()
        if job.status or job.leftovers:
            raise AssertionError(
                f"After its last test the job ended with status {job.status} and left {job.leftovers}.\n"
                + self._output_of(self._tests[-1])
            )

    def _read(self, subject):
        return self._reports.read(subject, self._ranks)

    def _output_of(self, test):
        output = self._job.output
        own = output[max(output.find(heading(test)), 0) :]
        return "The job's output:\n" + own.replace(heading(test), "")

    def _stacks(self):
        if not self._job.running:
            return ""
        for report in self._read(COLLECTION).values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(report["pid"], signal.SIGUSR2)
        time.sleep(0.5)
        stacks = {rank: self._reports.stacks(rank).read_text() for rank in range(self._ranks)}
        return f"\n{describe_by_rank({rank: without_pytest(text) for rank, text in stacks.items()})}"


def without_pytest(stacks):
    return "\n".join(
        line for line in stacks.splitlines() if "/_pytest/" not in line and "/pluggy/" not in line
    )


def describe_by_rank(texts):
    """Each text once, under the ranks that gave it."""
    ranks_of = {}
    for rank, text in texts.items():
        if text:
            ranks_of.setdefault(text, []).append(str(rank))
    return "\n".join(f"On rank {', '.join(ranks)}:\n{text}" for text, ranks in ranks_of.items())
