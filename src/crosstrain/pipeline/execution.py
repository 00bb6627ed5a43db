"""Run one planned job: its log, its lock, its cores, its failure and its stamp."""

import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from crosstrain import events, workspace
from crosstrain.errors import CrosstrainError, TransientError, naming
from crosstrain.files import key_of, sha256_of, write_atomically
from crosstrain.launch.job import Placement, SharedJob
from crosstrain.launch.joblog import JobLog, feed_of
from crosstrain.launch.ranks import threads_wanted
from crosstrain.locks import take_lock
from crosstrain.machine.cores import claim_cores, usable_cores
from crosstrain.machine.gpus import choose_device
from crosstrain.pipeline.code import Code
from crosstrain.pipeline.content import settle
from crosstrain.pipeline.failures import Failure, describe, note_of
from crosstrain.pipeline.planned import JobSpec
from crosstrain.results.stamps import read_stamp, remove_stamp, write_stamp


def run_job(job_file: Path, threads: int, log_file: Path | None) -> int:
    spec = JobSpec.model_validate_json(job_file.read_bytes())
    is_watched = log_file is not None and workspace.FEEDS.exists()
    log = JobLog(spec.title, log_file, events.Feed(feed_of(job_file)) if is_watched else None)
    try:
        with log.capturing():
            _run(spec, threads)
    except Exception as error:
        failure = _failure(spec, log, error)
    else:
        return 0
    with suppress(CrosstrainError, OSError):
        if log_file:
            write_atomically(note_of(job_file), failure.model_dump_json())
        if is_watched:
            return 1
    print(*describe([failure]), sep="\n", file=sys.stderr)
    return 1


def _failure(spec: JobSpec, log: JobLog, error: Exception) -> Failure:
    cause = str(error)
    if not isinstance(error, CrosstrainError | OSError):
        log.write(traceback.format_exc())
        cause = f"{type(error).__name__}: {error}"
    is_final = isinstance(error, CrosstrainError) and not isinstance(error, TransientError)
    failure = Failure(job=spec.label, cause=cause, is_final=is_final, log=log.path)
    # Only a crash needs the end of the log to explain it.
    is_explained = is_final or failure.is_stop or isinstance(error, OSError) or "\n" in cause
    end = "" if is_explained or not log.path else "".join(f"\n  | {line}" for line in log.tail)
    if log.path:
        log.write(f"error: {cause}\n")
    return failure.model_copy(update={"cause": cause + end})


def _run(spec: JobSpec, threads: int) -> None:
    # All that this process has done so far is import, so its CPU time is its age.
    started_at = time.time() - time.process_time()
    if spec.code and Code(workspace.CODE_DIGESTS).digest(spec.modules) != spec.code:
        raise CrosstrainError(
            "crosstrain's source is not the one that this job was planned with; run the study again"
        )
    # A job can outlive the Snakemake that started it, if that is killed.
    lock_file = workspace.LOCKS / key_of(str(spec.stamp.parent))
    if (lock := take_lock(lock_file)) is None:
        events.note("waiting for the job that an earlier invocation left running")
        lock, started_at = take_lock(lock_file, wait=True), time.time()
    with naming(spec.study_file):
        spec = settle(spec, sha256_of, choose_device)
    job, stamp = spec.job, read_stamp(spec.stamp)
    if stamp and stamp.content == spec.content:
        job.verify()
        replace(stamp, key=spec.key).write(spec.stamp)
        return
    given, usable = threads, usable_cores()
    if isinstance(job, SharedJob):
        # It was given more cores than it uses, to keep other jobs away.
        threads = min(threads, max(map(threads_wanted, job.members)))
    cores = tuple(claim_cores(threads))
    spare = tuple(core for core in usable if cores and core not in cores)[: given - threads]
    remove_stamp(spec.stamp)
    files = job.run(
        Placement(threads, cores, spare, hardware=spec.hardware, started_at=started_at, lock=lock)
    )
    job.verify()
    write_stamp(spec.stamp, spec.key, spec.content, files)
