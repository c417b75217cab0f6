// A warp per world and part. A part is whole trees of up to 31 bodies, one to a lane, and their wrenches never
// leave registers. Lane 31 holds zeros, for lanes that have nothing left to add.
constexpr unsigned ALL = 0xffffffff;

struct Wrench {
    float2 a, b, c;  // Torque, then force.

    __device__ Wrench from(int lane) const
    {
        auto take = [=](float2 v) { return make_float2(__shfl_sync(ALL, v.x, lane), __shfl_sync(ALL, v.y, lane)); };
        return {take(a), take(b), take(c)};
    }
};

// Per part and lane: its body (or -1), that body's root, and for each round, five bits naming the lane to add.
struct __align__(16) Seat {
    int body, root;
    unsigned sources;
    unsigned short first_dof, end_dof;
};

extern "C" __global__ void vote_and_shuffle(
    const Seat* __restrict__ seats, const unsigned char* __restrict__ dof_lane, unsigned worlds, unsigned nbody,
    unsigned nv, const float2* __restrict__ ft, const float3* __restrict__ xipos,
    const float3* __restrict__ subtree_com, const float2* __restrict__ cdof, float* __restrict__ qfrc)
{
    const unsigned world = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (world >= worlds) return;
    const Seat seat = seats[blockIdx.y * 32 + lane];
    const unsigned body = world * nbody + seat.body;
    float2 p = {}, q = {}, r = {};
    if (seat.body >= 0) {
        const float2* mine = ft + 3ull * body;
        p = mine[0], q = mine[1], r = mine[2];
    }
    const auto bits = [](float2 v) { return __float_as_uint(v.x) | __float_as_uint(v.y); };
    const bool loaded = (bits(p) | bits(q) | bits(r)) << 1;
    unsigned dof = seat.first_dof + lane;
    if (!__any_sync(ALL, loaded)) {
#pragma unroll 1
        for (; !ADD && dof < seat.end_dof; dof += 32) qfrc[world * nv + dof] = 0;
        return;
    }

    Wrench sum = {{q.y, r.x}, {r.y, p.x}, {p.y, q.x}};
    if (loaded) {
        const float3 at = xipos[body], centre = subtree_com[world * nbody + seat.root];
        const float x = at.x - centre.x, y = at.y - centre.y, z = at.z - centre.z;
        sum.a.x = fmaf(y, q.x, fmaf(-z, p.y, sum.a.x));
        sum.a.y = fmaf(z, p.x, fmaf(-x, q.x, sum.a.y));
        sum.b.x = fmaf(x, p.y, fmaf(-y, p.x, sum.b.x));
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const Wrench other = sum.from(seat.sources >> 5 * round);  // A shuffle reads only five bits.
        sum = {{sum.a.x + other.a.x, sum.a.y + other.a.y},
               {sum.b.x + other.b.x, sum.b.y + other.b.y},
               {sum.c.x + other.c.x, sum.c.y + other.c.y}};
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++, dof += 32) {
        const Wrench w = sum.from(dof_lane[dof]);
        if (dof < seat.end_dof) {
            const unsigned out = world * nv + dof;
            const float2* motion = cdof + 3ull * out;
            const float2 a = motion[0], b = motion[1], c = motion[2];
            const float value = a.x * w.a.x + a.y * w.a.y + b.x * w.b.x + b.y * w.b.y + c.x * w.c.x + c.y * w.c.y;
            qfrc[out] = ADD ? qfrc[out] + value : value;
        }
    }
}
