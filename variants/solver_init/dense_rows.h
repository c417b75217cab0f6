// A warp's two products with one world's dense J, whose rows have PITCH entries. Each dof has a lane.
constexpr unsigned ALL = 0xffffffff;
static_assert(NV <= 32);

class Jacobian {
  public:
    struct Shared {};

    __device__ explicit Jacobian(const float* J) : J(J) {}

    // Lane n is offered row `first` + n. Returns how many lanes took theirs.
    __device__ int take(int first, int rows)
    {
        taken = J + first * PITCH;
        return min(rows - first, 32);
    }

    __device__ float own_row_times(const float* qacc) const
    {
        const float4 *values = (const float4*)(taken + threadIdx.x % 32 * PITCH), *quads = (const float4*)qacc;
        float product = 0;
#pragma unroll
        for (unsigned k = 0; k < PITCH / 4; k++) {
            const float4 v = values[k], a = quads[k];
            product += v.x * a.x + v.y * a.y + v.z * a.z + v.w * a.w;
        }
        return product;
    }

    // Each lane brings its row's force. Only rows that have one are read again.
    __device__ void add_forces(float force)
    {
        const float* column = taken + min(threadIdx.x % 32, NV - 1u);
        for (unsigned left = __ballot_sync(ALL, force != 0); left; left &= left - 1) {
            const int row = __ffs(left) - 1;
            sum += __shfl_sync(ALL, force, row) * column[row * PITCH];
        }
    }

    __device__ float force_on(unsigned) const { return sum; }

  private:
    const float *J, *taken;
    float sum = 0;
};
