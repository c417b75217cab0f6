// The functions that Python calls.
#include "atomics.h"
#include "control.h"
#include "copies.h"
#include "counts.h"
#include "races.h"
#include "schedule.h"
#include "tensor.h"
#include "timing.h"
#include "uses.h"
#include "values.h"

// One launch, with its observers.
struct Run {
    Launch& launch;
    Log log;
    Counter counter;
    Values values;
    Timer timer;
    Uses uses;
    List<Observer*> observers;
    Scheduler scheduler;

    Run(Launch& launch, Races& races)
        : launch(launch),
          counter(launch),
          values(launch, log),
          timer(launch),
          uses(launch),
          scheduler(launch, log, observers) {
        races.begin(launch, log);
        observers.push(&counter);
        observers.push(&races);
        observers.push(&values);
        observers.push(&timer);
        observers.push(&uses);
    }
};

template <class T, class... Arguments> T* create(Arguments&... arguments) { return new (zeros<T>(1)) T(arguments...); }
template <class T> void destroy(T* made) { made->~T(), free(made); }

extern "C" {

// The ops, as name, type and address, up to one with no name.
Handlers::Entry* handlers() {
    Handlers& ops = *create<Handlers>();
    define_integers(ops);
    define_floats(ops);
    define_memory(ops);
    define_atomics(ops);
    define_copies(ops);
    define_collectives(ops);
    define_control(ops);
    define_tensor_ops(ops);
    ops.add(nullptr, nullptr, nullptr);
    return ops.entries.items;
}

Races* create_shadows() { return create<Races>(); }
void destroy_shadows(Races* races) { destroy(races); }
Run* begin_run(Launch* launch, Races* races) { return create<Run>(*launch, *races); }
void end_run(Run* run) { destroy(run); }

// Hand over the next blocks. With none, the launch has no more.
void feed(Run* run, const Assignment* blocks, u64 count) {
    run->scheduler.pending = blocks;
    run->scheduler.pending_end = blocks + count;
    run->scheduler.more_to_come = count;
}

u64 proceed(Run* run, s64 instructions) {
    Progress progress = run->scheduler.proceed(instructions);
    Launch& launch = run->launch;
    launch.findings = run->log.findings.items, launch.finding_count = run->log.findings.size;
    launch.printed = run->log.printed.items, launch.printed_count = run->log.printed.size;
    return progress;
}
}
