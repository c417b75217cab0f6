// A warp's two products with one world's sparse J. A window of its entries is copied to shared memory, so that J is
// read once and coalesced. Rows may lie anywhere in J.
constexpr unsigned ALL = 0xffffffff;

__device__ unsigned warp_max(unsigned value)
{
    for (int apart = 16; apart; apart /= 2) value = max(value, __shfl_xor_sync(ALL, value, apart));
    return value;
}

class Jacobian {
  public:
    struct __align__(8) Entry {
        float value;
        int column;
    };
    // Each quarter of the warp has a sum of its own for each dof.
    struct Shared {
        float4 sums[NV];
        Entry window[WINDOW];
    };
    static_assert(WINDOW >= NV, "any one row must fit");

    __device__ Jacobian(const int* rownnz, const int* rowadr, const int* colind, const float* J, Shared& shared)
        : rownnz(rownnz), rowadr(rowadr), colind(colind), J(J), shared(shared)
    {
        for (unsigned dof = threadIdx.x % 32; dof < NV; dof += 32) shared.sums[dof] = {};
    }

    // Lane n is offered row `first` + n. Returns how many lanes took theirs, which is at least one.
    __device__ int take(int first, int rows)
    {
        const int lane = threadIdx.x % 32, row = min(first + lane, rows - 1);
        const int address = rowadr[row], count = rownnz[row], start = __shfl_sync(ALL, address, 0);
        begin = address - start, end = begin + count;
        const unsigned outside = __ballot_sync(ALL, first + lane >= rows || address < start || end > WINDOW);
        const int taken = outside ? __ffs(outside) - 1 : 32;
        const unsigned used = warp_max(lane < taken ? end : 0);
        const float* values = J + start + lane;
        const int* columns = colind + start + lane;
#pragma unroll
        for (unsigned n = 0; n < WINDOW; n += 32)
            if (n + lane < used) shared.window[n + lane] = {values[n], columns[n]};
        __syncwarp();
        return taken;
    }

    __device__ float own_row_times(const float* qacc) const
    {
        float product = 0;
#pragma unroll 1
        for (const Entry* at = shared.window + begin; at < shared.window + end; at++) {
            const Entry entry = *at;
            product += entry.value * qacc[entry.column];
        }
        return product;
    }

    // Each lane brings its row's force. A quarter takes every fourth row, so the four of a contact go side by side.
    __device__ void add_forces(float force)
    {
        const unsigned quarter = threadIdx.x / 8 % 4, span = begin << 16 | end;
        float* sums = (float*)shared.sums + quarter;
        unsigned left = __ballot_sync(ALL, force != 0) & 0x11111111 << quarter;
        do {
            const int source = __ffs(left) - 1;
            const float scale = __shfl_sync(ALL, force, source);
            const unsigned other = __shfl_sync(ALL, span, source), stop = left ? other & 0xffff : 0;
#pragma unroll 1
            for (unsigned at = (other >> 16) + threadIdx.x % 8; at < stop; at += 8) {
                const Entry entry = shared.window[at];
                sums[4 * entry.column] += scale * entry.value;
            }
            __syncwarp();
            left &= left - 1;
        } while (__any_sync(ALL, left));
    }

    __device__ float force_on(unsigned dof) const
    {
        const float4 sums = shared.sums[dof];
        return sums.x + sums.y + sums.z + sums.w;
    }

  private:
    const int *rownnz, *rowadr, *colind;
    const float* J;
    Shared& shared;
    unsigned begin, end;  // Of this lane's row, in the window.
};
