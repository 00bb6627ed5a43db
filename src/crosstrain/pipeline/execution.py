"""Run one planned job: its log, its lock, its cores, its failure and its stamp."""

import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from crosstrain import events
from crosstrain.errors import CrosstrainError, naming
from crosstrain.files import sha256_of, write_atomically
from crosstrain.pipeline import workspace
from crosstrain.pipeline.code import Code
from crosstrain.pipeline.content import settle
from crosstrain.pipeline.duties import perform
from crosstrain.pipeline.jobs import Job
from crosstrain.pipeline.keys import key_of
from crosstrain.pipeline.stamps import clear_stamps, find_stamp, write_stamp
from crosstrain.runtime.cores import claim_cores
from crosstrain.runtime.devices import choose_device
from crosstrain.runtime.joblog import JobLog
from crosstrain.runtime.locks import take_lock
from crosstrain.runtime.workers import Allotment
from crosstrain.training.work import Probing


def run_job(job_file: Path, threads: int, log_file: Path | None) -> int:
    job = Job.model_validate_json(job_file.read_bytes())
    log = JobLog(job.title, log_file)
    note = workspace.FAILURES / f"{job_file.stem}.txt"
    try:
        with log.capturing():
            _run(job, threads, log)
    except (CrosstrainError, OSError) as error:
        cause = str(error)
    except Exception as error:
        log.write(traceback.format_exc())
        cause = f"{type(error).__name__}: {error}"
    else:
        note.unlink(missing_ok=True)
        return 0
    finally:
        log.end_progress()
    message = _describe_failure(job, log, cause)
    print(message, file=sys.stderr)
    if log_file:
        log.write(f"error: {cause}\n")
        # For Snakemake's own process, which may be on another machine, to show again at its end.
        with suppress(CrosstrainError, OSError):
            write_atomically(note, message)
    return 1


def _run(job: Job, threads: int, log: JobLog) -> None:
    # All that this process has done so far is import, so its CPU time is its age.
    started_at = time.time() - time.process_time()
    if job.code and Code(workspace.CODE_DIGESTS).digest(job.modules) != job.code:
        raise CrosstrainError(
            "crosstrain's source is not the one that this job was planned with; run the study again"
        )
    # A job can outlive the Snakemake that started it, which passes no SIGTERM on.
    lock_file = workspace.LOCKS / key_of(str(job.stamp.parent))
    if (lock := take_lock(lock_file)) is None:
        events.note("waiting for the job that an earlier invocation left running")
        lock, started_at = take_lock(lock_file, wait=True), time.time()
    with naming(job.study_file):
        job = settle(job, sha256_of, choose_device)
    if done := find_stamp(job.stamp, job.content):
        done.path.replace(job.stamp)
        job.stamp.touch()
        return
    cores = tuple(claim_cores(threads))
    clear_stamps(job.stamp)
    files = perform(job, Allotment(threads, log, started_at, job.hardware, cores, lock))
    if not isinstance(job.duty, Probing):
        write_stamp(job.stamp, job.content, files)


def _describe_failure(job: Job, log: JobLog, cause: str) -> str:
    title = job.title if job.title.startswith(job.duty.stage) else f"{job.duty.stage} {job.title}"
    lines = [f"{title} failed."]
    if log.path and log.tail:
        lines += [f"The end of {log.path}:", *(f"  | {line}" for line in log.tail)]
    return "\n".join([*lines, f"error: {cause}"])
