// Copies from global to shared memory that need no registers, so that a thread can have many in flight (sm_80 on).
#pragma once

// Starts a copy of 16 bytes. Only the first `bytes` are read, and the others become zero. Both ends must be aligned.
__device__ inline void start_copy(float4* shared, const float4* global, unsigned bytes = 16) {
    const unsigned address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(bytes) : "memory");
}

// Waits for this thread's copies. Other threads may read them only after a barrier that follows.
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
