"""The work of the `run` command: every case of every experiment, on every device."""

import shlex
from collections.abc import Callable, Sequence

from lab.devices import device_kind, device_kinds
from lab.model.grades import Grade
from lab.model.run_options import RunOptions
from lab.runner.context import MAX_DEFAULT_THREADS, RunContext, open_context
from lab.runner.experiments import ResolvedExperiment
from lab.runner.listener import Listener
from lab.runner.store import Store
from lab.runner.tasks import BASELINE, Rows, Task
from lab.support.nvtx_ranges import under_profiler


def run_experiments(options: RunOptions, store: Store, listener: Listener, for_profile: bool = False) -> None:
    """Run every case, and put its row into the store.

    `for_profile` marks the second run of the `profile` command, which is the one under Nsight.
    """

    def keep(rows: Rows) -> None:
        store.add(rows.values())
        for row in rows.values():
            listener.row(row)

    with open_context(options, listener, store) as context:
        is_profiled = under_profiler()
        if for_profile and is_profiled and len(context.experiments) > 1:
            context.experiments = [resolved for resolved in context.experiments if resolved.experiment.profile]
        labels = context.choose_devices(with_model=not for_profile)
        context.set_target_gpu(labels)
        context.open_devices(labels)

        tasks = [
            task
            for resolved in context.experiments
            for label in labels
            for task in _tasks_on_device(context, resolved, label, with_counted_sizes=for_profile and is_profiled)
        ]
        if options.targets or options.axes:  # The built-in experiments are known to be valid as they are.
            context.validate_inputs(tasks)
        with context.recording(shlex.join(["kernel-lab", *options.command_line("run")])):
            for task in tasks:
                task.is_profiled = is_profiled
                store.expect(task.blank_rows())
            listener.expect(sum(len(task.specs) for task in tasks))
            _run_tasks(context, tasks, keep)


def _run_tasks(context: RunContext, tasks: Sequence[Task], keep: Callable[[Rows], None]) -> None:
    """Run the timed tasks one at a time, then the others side by side, and last those that need much memory."""
    executor = context.executor
    executor.run(context.job(task, keep) for task in tasks if task.grade.is_timed)
    executor.stop_idle("host")
    untimed = [task for task in tasks if not task.grade.is_timed]
    for task in untimed:
        task.may_postpone = executor is context.local_executor  # A cluster's owner decides how many jobs fit on it.
    executor.run((context.job(task, keep) for task in untimed), alone=False)
    executor.run((context.job(task, keep) for task in untimed if task.memory_shares > 1), alone=False)


def _tasks_on_device(
    context: RunContext, resolved: ResolvedExperiment, device: str, with_counted_sizes: bool
) -> list[Task]:
    """Return the tasks of one experiment on one device.

    With `with_counted_sizes` a GPU also runs the sizes of `ptx`, to compare ncu's counters with its counts.
    """
    grade = device_kind(device).grade
    is_named = bool(context.options.devices)  # The device is in `--device`, and is not just a default one.
    if grade is Grade.PREDICTED and resolved.experiment.predict is False and not is_named:
        return []
    tasks = context.make_tasks(resolved, device, max_threads=None if is_named else MAX_DEFAULT_THREADS)
    if with_counted_sizes and grade is Grade.MEASURED:
        counting_kind = next(name for name, kind in device_kinds().items() if kind.grade is Grade.COUNTED)
        tasks += [
            task
            for task in context.make_tasks(resolved, device, sized_for=counting_kind)
            if task.specs[BASELINE].axes.get("wave") != 64  # An NVIDIA GPU has no wavefronts of 64 threads.
            and not any(task.specs == other.specs for other in tasks)
        ]
    return tasks
