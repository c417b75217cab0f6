// A warp per world takes its parts in turn. A part is whole trees of up to 31 bodies, one to a lane, and their wrenches
// never leave registers. Each lane also delivers one dof of its body, and spare lanes repeat the bodies that have
// more. Lane 31 holds zeros, for lanes that have nothing left to add.
constexpr unsigned ALL = 0xffffffff;

struct Wrench {
    float2 a, b, c;  // Torque, then force.

    __device__ Wrench from(int lane) const
    {
        auto take = [=](float2 v) { return make_float2(__shfl_sync(ALL, v.x, lane), __shfl_sync(ALL, v.y, lane)); };
        return {take(a), take(b), take(c)};
    }
};

// Per part and lane: its body (or -1), that body's root, for each round five bits naming the lane to add, and its
// dof (or -1).
struct __align__(16) Seat {
    int body, root;
    unsigned sources;
    int dof;
};

// One world's inputs.
struct World {
    const float2 *ft, *cdof;
    const float3 *xipos, *subtree_com;
};

// Puts a part's joint forces in `forces`, and says whether it had a wrench. The dofs that found no seat are in
// `unseated`, per pass and lane: 32 times the dof plus its body's lane, or -1.
__device__ bool sum_part(const World& world, const Seat seat, const int* unseated, float* forces)
{
    float2 p = {}, q = {}, r = {};
    if (seat.body >= 0) {
        const float2* mine = world.ft + 3 * seat.body;
        p = mine[0], q = mine[1], r = mine[2];
    }
    const auto bits = [](float2 v) { return __float_as_uint(v.x) | __float_as_uint(v.y); };
    const bool loaded = (bits(p) | bits(q) | bits(r)) << 1;
    if (!__any_sync(ALL, loaded)) {
        const auto clear = [=](int dof) {
            if (dof >= 0) forces[dof] = 0;
        };
        clear(seat.dof);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) clear(unseated[32 * pass] >> 5);
        return false;
    }

    Wrench sum = {{q.y, r.x}, {r.y, p.x}, {p.y, q.x}};
    if (loaded) {
        const float3 at = world.xipos[seat.body], centre = world.subtree_com[seat.root];
        const float x = at.x - centre.x, y = at.y - centre.y, z = at.z - centre.z;
        sum.a.x = fmaf(y, q.x, fmaf(-z, p.y, sum.a.x));
        sum.a.y = fmaf(z, p.x, fmaf(-x, q.x, sum.a.y));
        sum.b.x = fmaf(x, p.y, fmaf(-y, p.x, sum.b.x));
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const Wrench other = sum.from(seat.sources >> 5 * round);  // A shuffle reads only five bits.
        sum = {
            {sum.a.x + other.a.x, sum.a.y + other.a.y},
            {sum.b.x + other.b.x, sum.b.y + other.b.y},
            {sum.c.x + other.c.x, sum.c.y + other.c.y}};
    }
    const auto deliver = [=](int dof, const Wrench& w) {
        if (dof < 0) return;
        const float2* motion = world.cdof + 3 * dof;
        const float2 a = motion[0], b = motion[1], c = motion[2];
        forces[dof] = a.x * w.a.x + a.y * w.a.y + b.x * w.b.x + b.y * w.b.y + c.x * w.c.x + c.y * w.c.y;
    };
    deliver(seat.dof, sum);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int entry = unseated[32 * pass];
        deliver(entry >> 5, sum.from(entry));
    }
    return true;
}

// A block collects its worlds' forces and writes them as one run. That of eight worlds is whole sectors.
extern "C" __global__ void vote_and_shuffle(
    const Seat* __restrict__ seats, const int* __restrict__ unseated, unsigned worlds, unsigned nbody, unsigned nv,
    const float2* __restrict__ ft, const float3* __restrict__ xipos, const float3* __restrict__ subtree_com,
    const float2* __restrict__ cdof, float* __restrict__ qfrc)
{
    extern __shared__ float forces[];
    const unsigned first = blockIdx.x * WARPS, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    bool loaded = false;
    if (first + warp < worlds) {
        const unsigned body0 = (first + warp) * nbody, dof0 = (first + warp) * nv;
        const World world = {ft + 3ull * body0, cdof + 3ull * dof0, xipos + body0, subtree_com + body0};
#pragma unroll 1
        for (int part = 0; part < PARTS; part++)
            loaded |=
                sum_part(world, seats[32 * part + lane], unseated + 32 * PASSES * part + lane, forces + warp * nv);
    }
    if (!__syncthreads_or(loaded) && ADD) return;
    qfrc += first * nv;
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < min(worlds - first, WARPS) * nv; n += 32 * WARPS)
        qfrc[n] = ADD ? qfrc[n] + forces[n] : forces[n];
}
